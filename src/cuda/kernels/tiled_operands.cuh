// The operands of the tiled GEMM. Both are read as rows that run along K, in pieces of 16 bytes.
#pragma once

#include "scalar.cuh"

constexpr int piece_elements = 16 / sizeof(Element);
using Piece = Pack<Element, piece_elements>;

/// Whether a stored value is multiplied as it is. Weights are signed bytes beside unsigned ones too.
template <class Source>
constexpr bool is_element = same<Source, Element> || is_byte<Source>;

/// Where an element of a row lies. One in the padding, or past the end of K, is zero and must not be read.
template <class Source>
struct Spot {
  const Source* address;
  bool exists;
};

/// A row of a strided matrix. `whole` says that its pieces, along K or across it, are contiguous and aligned.
template <class Source, bool whole>
struct MatrixRow {
  static constexpr bool whole_pieces = whole, is_copyable = whole && is_element<Source>;
  const Source* start;
  Offset step;

  INLINE Spot<Source> spot(int index, int depth) const { return {start + index * step, index < depth}; }
};

/// An im2col row: one output pixel's window, tap by tap, with the `channels` of one group. Filter has the constants.
template <class Source, class Filter, bool whole>
struct WindowRow {
  static constexpr bool whole_pieces = whole, is_copyable = whole && is_element<Source>;
  const Source* first_channel;
  Offset corner;
  int x, y, width, height;

  INLINE static WindowRow of(const Source* first_channel, const Extent& extent, Offset pixel) {
    const int x = take_counter(pixel, extent.out_width) * Filter::stride_x - extent.pad_left;
    const int y = take_counter(pixel, extent.out_height) * Filter::stride_y - extent.pad_top;
    const Offset corner = ((pixel * extent.in_height + y) * extent.in_width + x) * Filter::pitch;
    return {first_channel, corner, x, y, extent.in_width, extent.in_height};
  }

  INLINE Spot<Source> spot(u32 index, int depth) const {
    const u32 tap = index / Filter::channels;
    const int across = tap % Filter::filter_width * Filter::dilation_x;
    const int down = tap / Filter::filter_width * Filter::dilation_y;
    const Offset from_corner = (Offset{down} * width + across) * Filter::pitch + int(index % Filter::channels);
    const bool in_image = !Filter::is_padded || (within(x + across, width) && within(y + down, height));
    return {first_channel + (corner + from_corner), index < depth && in_image};
  }
};

template <class Source>
INLINE Element to_element(Source x) {
  if constexpr (is_element<Source>) {
    return bit_cast<Element>(x);
  } else {
    return narrow<Element>(widen(x));
  }
}

/// Gives words, not elements: to take a piece apart would be to wait for its load.
template <class Row>
INLINE uint4 read_piece(const Row& row, int first, int depth) {
  if constexpr (Row::is_copyable) {
    const auto spot = row.spot(first, depth);
    return spot.exists ? *reinterpret_cast<const uint4*>(spot.address) : uint4{};
  } else {
    constexpr int run = Row::whole_pieces ? piece_elements : 1;
    Piece piece;
#pragma unroll
    for (int i = 0; i < piece_elements; i += run) {
      const auto spot = row.spot(first + i, depth);
      const auto values = load_pack<run>(spot.address, spot.exists);
#pragma unroll
      for (int j = 0; j < run; ++j) piece[i + j] = to_element(values[j]);
    }
    return bit_cast<uint4>(piece);
  }
}

/// What `read_piece` gave, as a stage holds it.
INLINE uint4 widened(const uint4& piece) { return piece; }

/// M, N and K of each GEMM.
struct Sizes {
  Offset rows;
  int columns, depth;
};
