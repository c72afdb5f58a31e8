// A convolution in small groups, by mma.sync. A block copies the pixels under a tile of results into shared memory
// once, for a slab of groups, and reads each tap from there. A warp holds one group's weights in registers. Every tile
// adds along K in order, so all give the same bits. generate/grouped/small_groups.cpp prints the constants.
#pragma once

#include "shared_memory.cuh"

constexpr int threads = 32 * slab * shares;
constexpr int halo_height = (tile_height - 1) * stride_y + (filter_height - 1) * dilation_y + 1;
constexpr int halo_width = (tile_width - 1) * stride_x + (filter_width - 1) * dilation_x + 1;
constexpr int tile_pixels = tile_images * tile_height * tile_width;
// K is counted in pieces of 8 channels, two to a step.
constexpr int pieces = channels / 8;
constexpr int all_pieces = filter_height * filter_width * pieces;
constexpr int steps = (all_pieces + 1) / 2;

/// From a window's first byte. A piece past the end repeats the last, and has weights of zero.
INLINE constexpr u32 place_of_piece(int piece) {
  if (piece == all_pieces) --piece;
  const int tap = piece / pieces;
  return (tap / filter_width * dilation_y * halo_width + tap % filter_width * dilation_x) * pixel_bytes +
         piece % pieces * 16;
}

struct Pixel {
  int image, y, x;
};

INLINE Pixel pixel_number(u32 number, u32 height, u32 width) {
  return {int(number / (height * width)), int(number / width % height), int(number % width)};
}

extern "C" __global__ void __launch_bounds__(threads) run(const Frame given) {
  const Frame& f = own_frame(given);
  const Extent extent = extent_of(f);
  extern __shared__ __align__(16) char memory[];
  const u32 halo = __cvta_generic_to_shared(memory);
  const int lane = threadIdx.x % 32;
  const int warp = warp_number();
  Offset first_image = block_number(f);
  const int first_group = take_counter(first_image, groups / slab) * slab;
  const int left = take_counter(first_image, ceil_div(extent.out_width, tile_width)) * tile_width;
  const int top = take_counter(first_image, ceil_div(extent.out_height, tile_height)) * tile_height;
  first_image *= tile_images;
  const int group = first_group + warp % slab;

  release_next_kernel();
  Pack<u32, 2> weights[steps][filters / 8];
#pragma unroll
  for (int i = 0; i < steps * filters / 8; ++i) {
    const int row = group * filters + i / steps * 8 + lane / 4;
    weights[i % steps][i / steps] = load_pack<2>(global<u32>(f.weights) + (row * steps + i % steps) * 8 + lane % 4 * 2);
  }
  await_previous_kernel();

#pragma unroll 4
  for (u32 i = threadIdx.x; i < tile_images * halo_height * halo_width * slab * pieces; i += threads) {
    const u32 number = i / (slab * pieces), piece = i % (slab * pieces);
    const Pixel at = pixel_number(number, halo_height, halo_width);
    const int y = top * stride_y - extent.pad_top + at.y;
    const int x = left * stride_x - extent.pad_left + at.x;
    const bool exists =
        first_image + at.image < extent.images && within(y, extent.in_height) && within(x, extent.in_width);
    const Offset pixel = exists ? ((first_image + at.image) * extent.in_height + y) * extent.in_width + x : 0;
    start_copy(halo + number * pixel_bytes + 16 * piece,
               image_of(f) + (pixel * pitch + first_group * channels + 8 * piece), exists);
  }
  commit_copies();
  await_copies<0>();
  __syncthreads();

#pragma unroll 1
  for (int first = warp / slab * 16; first < tile_pixels; first += shares * 16) {
    const Pixel own = pixel_number(min(first + lane % 16, tile_pixels - 1), tile_height, tile_width);
    const u32 window = halo +
                       ((own.image * halo_height + own.y * stride_y) * halo_width + own.x * stride_x) * pixel_bytes +
                       warp % slab * pieces * 16;
    f32 sums[filters / 8][4] = {};
#pragma unroll
    for (int step = 0; step < steps; ++step) {
      Fragment pixels;
      load_fragment(pixels, window + (lane < 16 ? place_of_piece(2 * step) : place_of_piece(2 * step + 1)));
#pragma unroll
      for (int i = 0; i < filters / 8; ++i)
        multiply_16x8<Element>(sums[i], pixels, weights[step][i][0], weights[step][i][1]);
    }

    // The filters are ordered so that a thread's sums of a row are runs of `lanes` neighbouring columns.
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int number = first + 8 * half + lane / 4;
      const Pixel at = pixel_number(number, tile_height, tile_width);
      if (number >= tile_pixels || first_image + at.image >= extent.images || top + at.y >= extent.out_height ||
          left + at.x >= extent.out_width)
        continue;
      const Offset row = ((first_image + at.image) * extent.out_height + top + at.y) * extent.out_width + left + at.x;
      OverflowWatch watch;
#pragma unroll
      for (int start = 0; start < filters / 4; start += lanes) {
        f32 run[lanes];
#pragma unroll
        for (int i = 0; i < lanes; ++i) run[i] = sums[(start + i) / 2][2 * half + i % 2];
        const int column = 4 * start + lane % 4 * lanes;
        store_results(f, group, row, column, filters, epilogue<lanes>(f, run, group, row, column, filters), watch);
      }
      report_overflow(f, watch, group, row);
    }
    __syncwarp();
  }
}
