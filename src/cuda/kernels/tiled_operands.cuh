// The operands of the tiled product. Both are read as rows that run along the depth, 16 bytes of Element at a time.
#pragma once

#include "scalar.cuh"

constexpr int piece_elements = 16 / sizeof(Element);
using Piece = Pack<Element, piece_elements>;

template <class Source>
INLINE Element to_element(Source x) {
  if constexpr (sizeof(Source) == sizeof(Element)) {
    return bit_cast<Element>(x);
  } else {
    return narrow<Element>(widen(x));
  }
}

/// A row of a strided matrix. `whole_pieces` says that its pieces are contiguous and aligned.
template <class Source, bool whole_pieces>
struct MatrixRow {
  const Source* start;
  Offset step;

  INLINE Piece piece(int first, int depth) const {
    Pack<Source, piece_elements> values;
    if constexpr (whole_pieces) {
      values = load_pack<piece_elements>(start + first, first < depth);
    } else {
#pragma unroll
      for (int i = 0; i < piece_elements; ++i)
        values[i] = load_pack<1>(start + (first + i) * step, first + i < depth)[0];
    }
    Piece piece;
#pragma unroll
    for (int i = 0; i < piece_elements; ++i) piece[i] = to_element(values[i]);
    return piece;
  }
};

/// The window of one output pixel: tap by tap, the `channels` of one group. Filter holds the layer's constants.
template <class Source, class Filter, bool whole_pieces>
struct WindowRow {
  const Source* image;
  int x, y, width, height;

  INLINE static WindowRow of(const Source* first_channel, const Extent& extent, Offset pixel) {
    const int x = take_counter(pixel, extent.out_width) * Filter::stride_x - Filter::pad_left;
    const int y = take_counter(pixel, extent.out_height) * Filter::stride_y - Filter::pad_top;
    return {first_channel + pixel * extent.in_height * extent.in_width * Filter::pitch, x, y, extent.in_width,
            extent.in_height};
  }

  template <int n>
  INLINE Pack<Source, n> read(u32 first, int depth) const {
    const u32 tap = first / Filter::channels;
    const int tap_x = x + tap % Filter::filter_width * Filter::dilation_x;
    const int tap_y = y + tap / Filter::filter_width * Filter::dilation_y;
    return load_pack<n>(image + (Offset{tap_y} * width + tap_x) * Filter::pitch + first % Filter::channels,
                        first < depth && within(tap_x, width) && within(tap_y, height));
  }

  INLINE Piece piece(int first, int depth) const {
    constexpr int run = whole_pieces ? piece_elements : 1;
    Piece piece;
#pragma unroll
    for (int i = 0; i < piece_elements; i += run) {
      const Pack<Source, run> values = read<run>(first + i, depth);
#pragma unroll
      for (int j = 0; j < run; ++j) piece[i + j] = to_element(values[j]);
    }
    return piece;
  }
};

/// Each matrix is a product of [rows, depth] by [depth, columns].
struct Sizes {
  Offset rows;
  int columns, depth;
};
