// What all forms of attention share: the tiles in shared memory, and the online softmax in registers.
#pragma once

#include "tile.cuh"

constexpr int threads = 32 * warps;
constexpr int tile_queries = 16 * row_blocks * warps;
/// A step is 32 bytes of the depth, or 16 columns or keys.
constexpr int depth_steps = ceil_div(depth * element_bytes, 32);
constexpr int width_steps = ceil_div(width, 16), key_steps = tile_keys / 16;

using KeyTile = Tile<tile_keys, depth, threads>;
using ValueTile = Tile<tile_keys, width, threads>;
using QueryTile = Tile<tile_queries, depth, threads>;

/// Loads keys as the B operand of mma.sync: both halves of K for 8 keys, then for the next 8.
INLINE void load_keys(Fragment& words, KeyTile keys, int key_step, int depth_step) {
  const u32 lane = threadIdx.x % 32;
  load_fragment(words, keys.address(lane / 16 * 8 + lane % 8, 2 * key_step, 32 * depth_step + lane / 8 % 2 * 16));
}

/// A warp's queries, as A operands. Unless it `holds_queries` in registers, they are read anew for each tile of keys.
struct Queries {
  QueryTile tile;
  int first_block;
  Fragment held[row_blocks][holds_queries ? depth_steps : 1];

  INLINE explicit Queries(QueryTile tile) : tile(tile), first_block(warp_number() * row_blocks) {
#pragma unroll
    for (int i = 0; holds_queries && i < row_blocks * depth_steps; ++i)
      tile.load_square<false>(held[i / depth_steps][i % depth_steps], first_block + i / depth_steps, i % depth_steps);
  }

  INLINE void get(Fragment& words, int block, int step) const {
    if constexpr (holds_queries) {
#pragma unroll
      for (int i = 0; i < 4; ++i) words[i] = held[block][step][i];
    } else {
      tile.load_square<false>(words, first_block + block, step);
    }
  }
};

/// A tile of keys as one thread meets it.
struct Turn {
  KeyTile keys;
  ValueTile values;
  Offset matrix;
  Offset row, last_row;  ///< The thread's first, and the sample's last.
  int first_key, count;
  bool is_uniform;  ///< Whether `mask` serves all its scores.
  Mask mask[1];
};

/// A thread's accumulators for 16 rows by `columns`. Those of its upper or (`half` = 1) its lower row are numbered
/// along that row, where each two are adjacent, and the next two are 8 columns on.
template <int columns>
struct Accumulators {
  static constexpr int in_a_row = columns / 4;
  f32 all[columns / 2];

  INLINE f32& at(int half, int i) { return all[i / 2 * 4 + 2 * half + i % 2]; }
  INLINE f32 at(int half, int i) const { return all[i / 2 * 4 + 2 * half + i % 2]; }
  INLINE static int column(int i) { return i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2; }
};
using Scores = Accumulators<tile_keys>;

/// The first GEMM's accumulators have the layout of the second's A operand.
template <class Half = Element>
INLINE void round_weights(Fragment& words, const Scores& weights, int key_step) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const f32 pair[2] = {weights.all[8 * key_step + 2 * i], weights.all[8 * key_step + 2 * i + 1]};
    words[i] = bit_cast<u32>(narrow_pack<Half>(pair));
  }
}

INLINE f32 minus_infinity() { return __uint_as_float(0xFF800000); }

INLINE f32 fast_exp(f32 x) {
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x * 1.44269504F));
  return x;
}

/// Reduces across the four threads that hold a row.
template <class Join>
INLINE f32 across_row(f32 x, Join join) {
  x = join(x, __shfl_xor_sync(~0U, x, 1));
  return join(x, __shfl_xor_sync(~0U, x, 2));
}

/// Turns products into scores, for the 16 queries from the thread's `row` on.
template <bool is_whole>
INLINE void apply_mask(const Frame& f, Scores& scores, const Turn& turn, Offset row) {
  if (is_whole && turn.is_uniform) {
#pragma unroll
    for (f32& x : scores.all) x = score(f, x, turn.mask[0]);
    return;
  }
#pragma unroll
  for (int i = 0; i < 2 * Scores::in_a_row; i += mask_lanes) {
    const int half = i / Scores::in_a_row, first = i % Scores::in_a_row, key = Scores::column(first);
    if (!is_whole && first / 4 * 16 >= turn.count) continue;
    const bool exists = is_whole || key < turn.count;
    Mask masks[mask_lanes];
    load_masks(f, masks, turn.matrix, op::min(row + 8 * half, turn.last_row), turn.first_key + (exists ? key : 0));
#pragma unroll
    for (int lane = 0; lane < mask_lanes; ++lane) {
      f32& x = scores.at(half, first + lane);
      x = exists ? score(f, x, masks[lane]) : minus_infinity();
    }
  }
}

/// The state of the online softmax for 16 queries.
struct QueryBlock {
  Accumulators<summed_columns> sums = {};
  /// What is taken off each row's scores: the largest of an earlier tile.
  f32 level[2] = {minus_infinity(), minus_infinity()};
  f32 total[2] = {};  ///< This thread's share.

  /// Turns scores into weights. The tile's first `count` keys exist.
  template <bool is_whole>
  INLINE void weigh(Scores& scores, int count) {
    const auto exists = [&](int i) { return is_whole || i / 4 * 16 < count; };
    f32 tops[2][2] = {{minus_infinity(), minus_infinity()}, {minus_infinity(), minus_infinity()}};
#pragma unroll
    for (int i = 0; i < 2 * Scores::in_a_row; ++i) {
      if (exists(i / 2)) tops[i % 2][i / 2 % 2] = fmaxf(tops[i % 2][i / 2 % 2], scores.at(i % 2, i / 2));
    }
    const f32 top[2] = {fmaxf(tops[0][0], tops[0][1]), fmaxf(tops[1][0], tops[1][1])};
    if (__any_sync(~0U, outgrows(0, top[0]) || outgrows(1, top[1]))) {
      rescale(0, top[0]);
      rescale(1, top[1]);
    }
    // A row may be masked out so far and still have keys later.
    const f32 shifts[2] = {level[0] == minus_infinity() ? 0 : level[0], level[1] == minus_infinity() ? 0 : level[1]};
#pragma unroll
    for (int i = 0; i < 2 * Scores::in_a_row; ++i) {
      f32& x = scores.at(i % 2, i / 2);
      x = exists(i / 2) ? fast_exp(x - shifts[i % 2]) : 0;
      total[i % 2] += x;
    }
  }

  /// Weights up to e^5 fit any type, so most tiles leave the level where it is.
  INLINE bool outgrows(int half, f32 top) const { return top > level[half] + 5; }

  /// `top` is the largest of this thread's scores. A row that has not outgrown its level keeps its bits.
  INLINE void rescale(int half, f32 top) {
    top = across_row(top, [](f32 a, f32 b) { return fmaxf(a, b); });
    const f32 shrink = outgrows(half, top) ? fast_exp(level[half] - top) : 1;
    if (outgrows(half, top)) level[half] = top;
    total[half] *= shrink;
#pragma unroll
    for (int i = 0; i < sums.in_a_row; ++i) sums.at(half, i) *= shrink;
  }

  INLINE void store(const Frame& f, Offset matrix, Offset row, int half, bool is_wanted) const {
    const f32 whole = across_row(total[half], [](f32 a, f32 b) { return a + b; });
    const f32 factor = 1 / whole;
    // Pairs of narrow results would fill only a part of each sector of memory.
    constexpr int n = sizeof(Stored) < 4 && width % 32 == 0 ? 8 : 2;
    OverflowWatch watch;
#pragma unroll
    for (int i = 0; i < width / 4; i += n) {
      const int column = 4 * i + threadIdx.x % 4 * n;
      f32 mixed[n];
#pragma unroll
      for (int j = 0; j < n; ++j) mixed[j] = zero_for_nan && !(whole > 0) ? 0 : sums.at(half, i + j) * factor;
      gather_columns(mixed);
      if (is_wanted)
        store_results(f, matrix, row, column, width, epilogue<n>(f, mixed, matrix, row, column, width), watch);
    }
    report_overflow(f, watch, matrix, row);
  }

  /// In the layout that kernel::Attention describes.
  INLINE void store_state(const Frame& f, Offset matrix, Offset row, int half, bool is_wanted, int split) const {
    const f32 whole = across_row(total[half], [](f32 a, f32 b) { return a + b; });
    if (!is_wanted) return;
    f32* const state = reinterpret_cast<f32*>(result_address(f, matrix, row, 0)) + split * (width + split_statistics);
#pragma unroll
    for (int i = 0; i < width / 4; i += 2)
      store_pack(state + sums.column(i), Pack<f32, 2>{{sums.at(half, i), sums.at(half, i + 1)}});
    if (threadIdx.x % 4 == 0) store_pack(state + width, Pack<f32, 2>{{level[half], whole}});
  }
};
