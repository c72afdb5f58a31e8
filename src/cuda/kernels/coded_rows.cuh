// The GEMM of a few rows with coded weights, as in a decoder's step. Its time goes to the weights, so those never pass
// through shared memory: a thread widens the codes that mma.sync wants of it, and has many more in flight meanwhile.
//
// A block takes 16 rows, and each warp `column_blocks` times 8 columns, along K in the order of the tiled GEMM.
#pragma once

#include "shared_memory.cuh"

constexpr int threads = 32 * warps;
constexpr int stage_depth = runs * run_depth, run_steps = run_depth / 16;
constexpr int row_bytes = 2 * stage_depth + 16;  ///< Padded against bank conflicts.

/// The four threads of a column load the same, and take two codes of every eight.
using Run = Codes<run_depth>;

using Runs = Run[runs][column_blocks];

/// Starts copying a stage of the block's rows, with zeros for what lies past either end.
INLINE void fetch_rows(const Frame& f, u32 stage, Offset first_row, int first, const Sizes& sizes) {
  constexpr int threads_of_a_row = threads / 16;
  const int row = threadIdx.x / threads_of_a_row;
  const auto source = a_row(f, 0, op::min(first_row + row, sizes.rows - 1));
#pragma unroll
  for (int i = 0; i < stage_depth; i += threads_of_a_row * piece_elements) {
    const int place = i + threadIdx.x % threads_of_a_row * piece_elements;
    const auto spot = source.spot(first + place, sizes.depth);
    if (place < stage_depth)
      start_copy(stage + row * row_bytes + 2 * place, spot.address, spot.exists && first_row + row < sizes.rows);
  }
  commit_copies();
}

extern "C" __global__ void __launch_bounds__(threads) run(const Frame given) {
  const Frame& f = own_frame(given);
  extern __shared__ __align__(16) char memory[];
  const auto stage = [&](int side) { return u32(__cvta_generic_to_shared(memory)) + side * 16 * row_bytes; };
  const Sizes sizes = sizes_of(f);
  const int lane = threadIdx.x % 32;
  Offset block = block_number(f);
  const Offset first_row = take_counter(block, ceil_div(sizes.rows, 16)) * 16;
  const int first_column = (block * warps + threadIdx.x / 32) * column_blocks * 8;
  const auto read_runs = [&](Runs& into, int first_run) {
#pragma unroll
    for (int i = 0; i < runs * column_blocks; ++i) {
      const int column = min(first_column + i % column_blocks * 8 + lane / 4, sizes.columns - 1);
      into[i / column_blocks][i % column_blocks] =
          read_codes<run_depth>(b_column(f, 0, column), first_run + i / column_blocks);
    }
  };

  Runs next;
  read_runs(next, 0);
  release_next_kernel();
  await_previous_kernel();
  fetch_rows(f, stage(0), first_row, 0, sizes);

  f32 sums[column_blocks][4] = {};
#pragma unroll 2
  for (int turn = 0; turn * stage_depth < sizes.depth; ++turn) {
    Runs now;
#pragma unroll
    for (int i = 0; i < runs * column_blocks; ++i)
      now[i / column_blocks][i % column_blocks] = next[i / column_blocks][i % column_blocks];
    read_runs(next, (turn + 1) * runs);
    await_copies<0>();
    __syncthreads();
    if ((turn + 1) * stage_depth < sizes.depth)
      fetch_rows(f, stage(turn % 2 ^ 1), first_row, (turn + 1) * stage_depth, sizes);
#pragma unroll
    for (int step = 0; step < runs * run_steps; ++step) {
      Fragment a;
      load_fragment(a, stage(turn % 2) + lane % 16 * row_bytes + lane / 16 * 16 + 32 * step);
#pragma unroll
      for (int i = 0; i < column_blocks; ++i) {
        const Run& codes = now[step / run_steps][i];
        const Widener widener(codes);
        const u32* const words = codes.words.lane + step % run_steps * code_bits / 2;
        multiply_16x8<f16>(sums[i], a, widener.halves(words, lane % 4),
                           widener.halves(words + code_bits / 4, lane % 4));
      }
    }
  }

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const Offset row = first_row + lane / 4 + 8 * half;
    if (row >= sizes.rows) return;
    OverflowWatch watch;
#pragma unroll
    for (int i = 0; i < column_blocks; ++i) {
      const int column = first_column + 8 * i + lane % 4 * 2;
      store_results(f, 0, row, column, sizes.columns, epilogue<2>(f, sums[i] + 2 * half, 0, row, column, sizes.columns),
                    watch);
    }
    report_overflow(f, watch, 0, row);
  }
}
