// Depthwise convolution. A thread takes `lanes` channels of a patch of pixels, so that it loads each input once for all
// the taps that use it. Every patch accumulates tap by tap, so all give the same bits. generate/grouped/depthwise.cpp
// prints the constants.
#pragma once

constexpr int reach_x = (patch_width - 1) * stride_x + (filter_width - 1) * dilation_x + 1;
constexpr int reach_y = (patch_height - 1) * stride_y + (filter_height - 1) * dilation_y + 1;

using PatchRow = Sum[patch_width][lanes];
using InputRow = Pack<Source, lanes>[reach_x];

/// The tap that lies `distance` pixels into a window, or -1.
INLINE constexpr int tap_at(int distance, int dilation, int taps) {
  return distance >= 0 && distance % dilation == 0 && distance / dilation < taps ? distance / dilation : -1;
}

/// `taps` is the first weight of one row of the filter.
INLINE void add_row(PatchRow& sums, const InputRow& pixels, const Sum* taps) {
#pragma unroll
  for (int tap = 0; tap < filter_width; ++tap) {
    const auto weights = load_pack<lanes>(taps + tap * channels);
#pragma unroll
    for (int x = 0; x < patch_width; ++x) {
#pragma unroll
      for (int i = 0; i < lanes; ++i)
        sums[x][i] =
            op::fma(static_cast<Sum>(widen(pixels[x * stride_x + tap * dilation_x][i])), weights[i], sums[x][i]);
    }
  }
}

extern "C" __global__ void __launch_bounds__(threads) run(const Frame given) {
  const Frame& f = own_frame(given);
  const Extent extent = extent_of(f);
  Offset image = Offset{1} * block_number(f) * threads + threadIdx.x;
  const int channel = take_counter(image, channels / lanes) * lanes;
  const int out_x = take_counter(image, ceil_div(extent.out_width, patch_width)) * patch_width;
  const int out_y = take_counter(image, ceil_div(extent.out_height, patch_height)) * patch_height;
  release_next_kernel();
  await_previous_kernel();
  if (image >= extent.images) return;

  PatchRow sums[patch_height] = {};
#pragma unroll(filter_height <= 5 ? reach_y : 1)
  for (int down = 0; down < reach_y; down += patch_height == 1 ? dilation_y : 1) {
    const int y = out_y * stride_y - extent.pad_top + down;
    const int first_x = out_x * stride_x - extent.pad_left;
    const Source* row = image_of(f) + ((image * extent.in_height + y) * extent.in_width + first_x) * pitch + channel;
    InputRow pixels;
#pragma unroll
    for (int x = 0; x < reach_x; ++x)
      pixels[x] =
          load_pack<lanes>(row + x * pitch, within(y, extent.in_height) && within(first_x + x, extent.in_width));
#pragma unroll
    for (int out = 0; out < patch_height; ++out) {
      const int tap = tap_at(down - out * stride_y, dilation_y, filter_height);
      if (tap >= 0) add_row(sums[out], pixels, global<Sum>(f.weights) + tap * filter_width * channels + channel);
    }
  }

  // Pixels past the edge repeat the last, and are not stored.
  const auto pixel = [&](int i) {
    return (image * extent.out_height + min(out_y + i / patch_width, extent.out_height - 1)) * extent.out_width +
           min(out_x + i % patch_width, extent.out_width - 1);
  };
  Pack<Stored, lanes> packs[patch_height * patch_width];  // All before any store, so that the epilogue's loads overlap.
#pragma unroll
  for (int i = 0; i < patch_height * patch_width; ++i)
    packs[i] = epilogue<lanes>(f, sums[i / patch_width][i % patch_width], 0, pixel(i), channel, channels);
  OverflowWatch watch;
#pragma unroll
  for (int i = 0; i < patch_height * patch_width; ++i) {
    if (out_y + i / patch_width < extent.out_height && out_x + i % patch_width < extent.out_width)
      store_results(f, 0, pixel(i), channel, channels, packs[i], watch);
  }
  report_overflow(f, watch, 0, pixel(0));
}
