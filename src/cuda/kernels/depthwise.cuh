// Depthwise convolution. A thread takes `lanes` channels of `run_length` pixels along a row, so that it loads each
// input once for all the taps that see it. Each sum goes tap by tap, whatever the run. generate/depthwise.cpp prints
// the constants.
#pragma once

extern "C" __global__ void __launch_bounds__(threads) run(const Frame f) {
  constexpr int reach = (run_length - 1) * stride_x + (filter_width - 1) * dilation_x + 1;
  const Extent extent = extent_of(f);
  Offset image = Offset{1} * block_number(f) * threads + threadIdx.x;
  const int channel = take_counter(image, channels / lanes) * lanes;
  const int out_x = take_counter(image, ceil_div(extent.out_width, run_length)) * run_length;
  const int out_y = take_counter(image, extent.out_height);
  release_next_kernel();
  await_previous_kernel();
  if (image >= extent.images) return;

  Sum sums[run_length][lanes] = {};
#pragma unroll(filter_height <= 5 ? filter_height : 1)
  for (int tap_y = 0; tap_y < filter_height; ++tap_y) {
    Pack<Sum, lanes> weights[filter_width];
#pragma unroll
    for (int tap_x = 0; tap_x < filter_width; ++tap_x) {
      weights[tap_x] = load_pack<lanes>(global<Sum>(f.weights) + (tap_y * filter_width + tap_x) * channels + channel);
    }
    const int y = out_y * stride_y - pad_top + tap_y * dilation_y;
    const int first_x = out_x * stride_x - pad_left;
    const Source* row = image_of(f) + ((image * extent.in_height + y) * extent.in_width + first_x) * pitch + channel;
#pragma unroll
    for (int x = 0; x < reach; ++x) {
      const auto pixel =
          load_pack<lanes>(row + x * pitch, within(y, extent.in_height) && within(first_x + x, extent.in_width));
#pragma unroll
      for (int out = 0; out < run_length; ++out) {
        const int distance = x - out * stride_x;
        if (distance < 0 || distance % dilation_x != 0 || distance / dilation_x >= filter_width) continue;
#pragma unroll
        for (int i = 0; i < lanes; ++i) {
          sums[out][i] = op::fma(static_cast<Sum>(widen(pixel[i])), weights[distance / dilation_x][i], sums[out][i]);
        }
      }
    }
  }

  const Offset row_start = (image * extent.out_height + out_y) * extent.out_width;
  Pack<Stored, lanes> packs[run_length];  // All before any store, so that the epilogue's loads overlap.
#pragma unroll
  for (int out = 0; out < run_length; ++out)
    packs[out] =
        epilogue<lanes>(f, sums[out], 0, row_start + min(out_x + out, extent.out_width - 1), channel, channels);
#pragma unroll
  for (int out = 0; out < run_length; ++out) {
    if (out_x + out < extent.out_width) store_results(f, 0, row_start + out_x + out, channel, channels, packs[out]);
  }
}
