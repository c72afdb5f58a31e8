// softmax(score(queries x keys)) x values on the tensor cores, with the scores never leaving the registers.
//
// A warp takes blocks of 16 queries through the keys, a tile at a time, with an online softmax: it keeps each row's
// largest score so far, and rescales the accumulators when that grows. Every variant has the same tiles of keys, and so
// gives the same bits. With `keys_per_split`, a block takes only that many keys, and leaves its state for a later
// kernel to merge. generate/attention.cpp prints the operands and the constants.
#pragma once

#include "shared_memory.cuh"

constexpr int threads = 32 * warps;
constexpr int tile_queries = 16 * row_blocks * warps;
constexpr int depth_steps = ceil_div(depth, 16), width_steps = ceil_div(width, 16), key_steps = tile_keys / 16;

/// The accumulators of a 16 x 16 tile. A thread's are indexed by [column / 8][row / 8][column % 2].
using Square = f32[2][2][2];

INLINE f32 minus_infinity() { return __uint_as_float(0xFF800000); }

/// Starts copying rows from `first` on to shared memory, with zeros for what lies past either end.
template <int count, int length, int row_bytes>
INLINE void fetch_rows(u32 to, const Rows& rows, int first) {
  constexpr u32 pieces = row_bytes / 16 - 1;
#pragma unroll
  for (u32 start = 0; start < count * pieces; start += threads) {
    if (start + threads > count * pieces && start + threadIdx.x >= count * pieces) break;
    const u32 i = start % pieces + threadIdx.x;
    const int row = start / pieces + i / pieces, column = i % pieces * 8;
    const bool exists = first + row < rows.count && column < length;
    const f16* from = rows.first + (exists ? (first + row) * rows.step + column : 0);
    start_copy(to + row * row_bytes + 2 * column, from, exists);
  }
}

/// The 16 x 16 elements of a tile that start at (16 * row_step, 16 * column_step).
template <int row_bytes, bool transposed>
INLINE void load_square(Fragment& words, u32 tile, int row_step, int column_step) {
  load_fragment<transposed>(
      words, tile + (16 * row_step + threadIdx.x % 16) * row_bytes + 32 * column_step + threadIdx.x % 32 / 16 * 16);
}

/// Loads keys as mma.sync's B operand: both halves of K for 8 keys, then for the next 8.
INLINE void load_keys(Fragment& words, u32 tile, int key_step, int depth_step) {
  const int lane = threadIdx.x % 32;
  load_fragment(
      words, tile + (16 * key_step + lane / 16 * 8 + lane % 8) * key_row_bytes + 32 * depth_step + lane / 8 % 2 * 16);
}

INLINE void multiply(f32 (&sums)[2][2], const Fragment& a, u32 b_first, u32 b_second) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, "
      "%3};"
      : "+f"(sums[0][0]), "+f"(sums[0][1]), "+f"(sums[1][0]), "+f"(sums[1][1])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_first), "r"(b_second));
}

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

/// The state of the online softmax for 16 queries.
struct QueryBlock {
  Fragment queries[depth_steps];
  Square scores[key_steps];
  Square sums[width_steps] = {};
  f32 largest[2] = {minus_infinity(), minus_infinity()};
  f32 total[2] = {};  ///< This thread's share.

  /// Turns the scores of the upper or (`half` = 1) the lower row into weights. The tile's first `count` keys exist.
  template <bool is_whole>
  INLINE void weigh(const Frame& f, Offset matrix, Offset row, int half, int first_key, int count) {
    f32 top = largest[half];
#pragma unroll
    for (int i = 0; i < 4 * key_steps; ++i) {
      if (!is_whole && i / 4 * 16 >= count) continue;
      const int key = i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2;
      f32& x = scores[i / 4][i / 2 % 2][half][i % 2];
      x = is_whole || key < count ? score(f, x, matrix, row, first_key + key) : minus_infinity();
      top = fmaxf(top, x);
    }
    top = across_row(top, [](f32 a, f32 b) { return fmaxf(a, b); });
    const f32 shift = top == minus_infinity() ? 0 : top;  // A row may be masked out so far and still have keys later.
    const f32 shrink = fast_exp(largest[half] - shift);
    largest[half] = top;
    total[half] *= shrink;
#pragma unroll
    for (int i = 0; i < 4 * width_steps; ++i) sums[i / 4][i / 2 % 2][half][i % 2] *= shrink;
#pragma unroll
    for (int i = 0; i < 4 * key_steps; ++i) {
      if (!is_whole && i / 4 * 16 >= count) continue;
      f32& x = scores[i / 4][i / 2 % 2][half][i % 2];
      x = fast_exp(x - shift);
      total[half] += x;
    }
  }

  INLINE void store(const Frame& f, Offset matrix, Offset row, int half, int row_count) const {
    const f32 whole = across_row(total[half], [](f32 a, f32 b) { return a + b; });
    const f32 factor = 1 / whole;
    if (row >= row_count) return;
    OverflowWatch watch;
#pragma unroll
    for (int i = 0; i < width / 8; ++i) {
      const int column = 8 * i + threadIdx.x % 4 * 2;
      f32 mixed[2];
#pragma unroll
      for (int j = 0; j < 2; ++j) mixed[j] = zero_for_nan && !(whole > 0) ? 0 : sums[i / 2][i % 2][half][j] * factor;
      store_results(f, matrix, row, column, width, epilogue<2>(f, mixed, matrix, row, column, width), watch);
    }
    report_overflow(f, watch, matrix, row);
  }

  /// In the layout that kernel::Attention describes.
  INLINE void store_state(const Frame& f, Offset matrix, Offset row, int half, int row_count, int split) const {
    const f32 whole = across_row(total[half], [](f32 a, f32 b) { return a + b; });
    if (row >= row_count) return;
    f32* const state = reinterpret_cast<f32*>(result_address(f, matrix, row, 0)) + split * (width + split_statistics);
#pragma unroll
    for (int i = 0; i < width / 8; ++i) {
      const f32(&pair)[2] = sums[i / 2][i % 2][half];
      store_pack(state + 8 * i + threadIdx.x % 4 * 2, Pack<f32, 2>{{pair[0], pair[1]}});
    }
    if (threadIdx.x % 4 == 0) store_pack(state + width, Pack<f32, 2>{{largest[half], whole}});
  }
};

/// One tile of keys and values, of which the first `count` exist.
template <bool is_whole>
INLINE void attend(const Frame& f, QueryBlock (&blocks)[row_blocks], Offset matrix, Offset row, Offset last_row,
                   u32 keys, u32 values, int first_key, int count) {
#pragma unroll
  for (int key = 0; key < key_steps; ++key) {
#pragma unroll
    for (int i = 0; i < 8 * row_blocks; ++i) blocks[i / 8].scores[key][i / 4 % 2][i / 2 % 2][i % 2] = 0;
    if (!is_whole && 16 * key >= count) continue;
#pragma unroll
    for (int step = 0; step < depth_steps; ++step) {
      Fragment k;
      load_keys(k, keys, key, step);
#pragma unroll
      for (int i = 0; i < 2 * row_blocks; ++i)
        multiply(blocks[i / 2].scores[key][i % 2], blocks[i / 2].queries[step], k[i % 2 * 2], k[i % 2 * 2 + 1]);
    }
  }
#pragma unroll
  for (int i = 0; i < 2 * row_blocks; ++i)
    blocks[i / 2].template weigh<is_whole>(f, matrix, op::min(row + 8 * i, last_row), i % 2, first_key, count);
#pragma unroll
  for (int key = 0; key < key_steps; ++key) {
    if (!is_whole && 16 * key >= count) continue;
    Fragment weights[row_blocks];  // The first GEMM's accumulators have the layout of the second's A operand.
#pragma unroll
    for (int i = 0; i < 4 * row_blocks; ++i)
      weights[i / 4][i % 4] = bit_cast<u32>(narrow_pack<f16>(blocks[i / 4].scores[key][i / 2 % 2][i % 2]));
#pragma unroll
    for (int step = 0; step < width_steps; ++step) {
      Fragment v;
      load_square<value_row_bytes, true>(v, values, key, step);
#pragma unroll
      for (int i = 0; i < 2 * row_blocks; ++i)
        multiply(blocks[i / 2].sums[step][i % 2], weights[i / 2], v[i % 2 * 2], v[i % 2 * 2 + 1]);
    }
  }
}

extern "C" __global__ void __launch_bounds__(threads) run(const Frame given) {
  const Frame& f = own_frame(given);
  extern __shared__ __align__(16) char memory[];
  const u32 query_tile = __cvta_generic_to_shared(memory);
  const auto key_tile = [&](int side) {
    return query_tile + tile_queries * key_row_bytes + side * tile_keys * (key_row_bytes + value_row_bytes);
  };
  const auto value_tile = [&](int side) { return key_tile(side) + tile_keys * key_row_bytes; };

  Offset matrix = block_number(f);
  const int all_keys = keys_of(f, 0).count;
  const int split = keys_per_split > 0 ? take_counter(matrix, ceil_div(all_keys, keys_per_split)) : 0;
  const int start = split * keys_per_split;
  const int end = keys_per_split > 0 ? min(start + keys_per_split, all_keys) : all_keys;
  const int first_query = take_counter(matrix, ceil_div(queries_of(f, 0).count, tile_queries)) * tile_queries;
  const Rows queries = queries_of(f, matrix), keys = keys_of(f, matrix), values = values_of(f, matrix);
  const int first_block = warp_number() * row_blocks;
  const Offset row = first_query + 16 * first_block + threadIdx.x % 32 / 4;
  const auto fetch_tile = [&](int first, int side) {
    fetch_rows<tile_keys, depth, key_row_bytes>(key_tile(side), keys, first);
    fetch_rows<tile_keys, width, value_row_bytes>(value_tile(side), values, first);
  };
  release_next_kernel();
  await_previous_kernel();
  fetch_rows<tile_queries, depth, key_row_bytes>(query_tile, queries, first_query);
  fetch_tile(start, 0);

  const auto await_tile = [] {
    commit_copies();
    await_copies<0>();
    __syncthreads();
  };
  await_tile();
  QueryBlock blocks[row_blocks];
#pragma unroll
  for (int i = 0; i < row_blocks * depth_steps; ++i) {
    load_square<key_row_bytes, false>(blocks[i / depth_steps].queries[i % depth_steps], query_tile,
                                      first_block + i / depth_steps, i % depth_steps);
  }

  const bool has_queries = first_query + 16 * first_block < queries.count;
  const int whole = end / tile_keys * tile_keys;
  int side = 0;
#pragma unroll 1
  for (int first = start; first < whole; first += tile_keys, side ^= 1) {
    const bool is_last = first + tile_keys == end;
    if (!is_last) fetch_tile(first + tile_keys, side ^ 1);
    if (has_queries)
      attend<true>(f, blocks, matrix, row, queries.count - 1, key_tile(side), value_tile(side), first, tile_keys);
    if (!is_last) await_tile();
  }
  if (!has_queries) return;
  if (whole < end)
    attend<false>(f, blocks, matrix, row, queries.count - 1, key_tile(side), value_tile(side), whole, end - whole);
#pragma unroll
  for (int i = 0; i < 2 * row_blocks; ++i) {
    if (keys_per_split > 0) {
      blocks[i / 2].store_state(f, matrix, row + 8 * i, i % 2, queries.count, split);
    } else {
      blocks[i / 2].store(f, matrix, row + 8 * i, i % 2, queries.count);
    }
  }
}
