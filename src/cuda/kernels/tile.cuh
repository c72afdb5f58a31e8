// A matrix that all the warps of a block copy to shared memory. The generator has defined Element.
#pragma once

#include "shared_memory.cuh"

constexpr int element_bytes = sizeof(Element);

/// In global memory. Each is contiguous, and aligned to 16 bytes at both ends.
struct Rows {
  const Element* first;
  Offset step;
  int count;
};

/// `count` rows of `length` elements in shared memory, for a block of `threads`. They are cut into swizzled panels,
/// which is how wgmma reads them, and which spares ldmatrix any bank conflict.
template <int count, int length, int threads>
struct Tile {
  static constexpr int row_bytes = ceil_div(length, 16) * 16 * element_bytes;
  static constexpr int panel_row_bytes = row_bytes % 128 == 0 ? 128 : row_bytes % 64 == 0 ? 64 : 32;
  static constexpr int panel_bytes = count * panel_row_bytes, bytes = count * row_bytes;
  u32 start;

  /// Of a byte in row number row + 8 * block, written so that a constant block folds to an immediate.
  INLINE u32 address(u32 row, int block, u32 byte) const {
    return start + byte / panel_row_bytes * panel_bytes +
           (swizzled<panel_row_bytes>(row * panel_row_bytes) ^ byte % panel_row_bytes) + 8 * block * panel_row_bytes;
  }

  /// Starts copying rows from `first` on, with zeros for what lies past either end.
  INLINE void fetch(const Rows& rows, int first) const {
    const Rows rest{rows.first + first * rows.step, rows.step, rows.count - first};
    rest.count >= count ? copy<true>(rest) : copy<false>(rest);
  }

  /// Testing each row would be a quarter of an attention's instructions, so a whole tile has code of its own.
  template <bool is_whole>
  INLINE void copy(const Rows& rows) const {
    constexpr u32 pieces = row_bytes / 16;
#pragma unroll
    for (u32 done = 0; done < count * pieces; done += threads) {
      if (done + threads > count * pieces && done + threadIdx.x >= count * pieces) break;
      const u32 i = done % (8 * pieces) + threadIdx.x;
      const int block = done / (8 * pieces), row = i / pieces;
      const int byte = i % pieces * 16, column = i % pieces * (16 / element_bytes);
      const bool exists = (is_whole || 8 * block + row < rows.count) && (length % 16 == 0 || column < length);
      const Element* const from = rows.first + (row * rows.step + column) + 8 * block * rows.step;
      start_copy(address(row, block, byte), exists ? from : rows.first, exists);
    }
  }

  /// The 16 rows of 32 bytes that start at row 16 * row_step and byte 32 * column_step.
  template <bool transposed>
  INLINE void load_square(Fragment& words, int row_step, int column_step) const {
    load_fragment<transposed>(words, address(threadIdx.x % 16, 2 * row_step, 32 * column_step + (threadIdx.x & 16)));
  }
};
