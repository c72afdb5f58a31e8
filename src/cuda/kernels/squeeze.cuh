// Two 1x1 convolutions of few rows with a narrow result between them, such as those of a squeeze-and-excite block.
//
// Each block computes all of that result for its rows, and from it some columns of the second. Its weights arrive while
// the kernel before still runs. They are packed for wgmma, and mma.sync in the order of K gives wgmma's bits.
#pragma once

constexpr int threads = 2 * tile_columns, hidden = layer::columns, hidden_groups = ceil_div(hidden, 16);
/// The adjacent results of a thread, as in wgmma_epilogue.cuh.
constexpr int span = sizeof(next::Stored) == 2 ? 2 : 4;

using Inputs = Tile<tile_rows, depth, threads>;
using FirstWeights = Tile<16 * hidden_groups, depth, threads>;
using Hidden = Tile<tile_rows, hidden, threads>;
using SecondWeights = Tile<tile_columns, hidden, threads>;

/// The 16 x 16 sums of group number `group` of the filters. A thread has those of its upper or (`half` = 1) its lower
/// row in 2 * half and the next, and those 8 columns on in the same of the second four.
template <int length, class A, class B>
INLINE void multiply(f32 (&sums)[8], A rows, B filters, int group) {
#pragma unroll 8
  for (int step = 0; step < ceil_div(length, 16); ++step) {
    Fragment a, b;
    rows.template load_square<false>(a, 0, step);
    filters.template load_square<false>(b, group, step);
    multiply_16x8<Element>(sums, a, b[0], b[2]);
    multiply_16x8<Element>(sums + 4, a, b[1], b[3]);
  }
}

/// An epilogue's constants for a thread's four columns, which are in packs of n.
template <int n, int count>
struct ChannelValues {
  Pack<f32, n> packs[4 / n][count + 1];
  int first;

  template <class Load>
  INLINE ChannelValues(int group, int columns, Load load) : first(16 * group + threadIdx.x % 4 * n) {
#pragma unroll
    for (int i = 0; i < 4 * count; ++i)
      packs[i % 4 / n][i / 4][i % n] = load(i / 4, min(column(i % 4 / n) + i % n, columns - 1));
  }

  INLINE int column(int pack) const { return first + 8 * pack; }
};

extern "C" __global__ void __launch_bounds__(threads) run(const Frame f) {
  extern __shared__ __align__(128) char memory[];
  const Inputs inputs{static_cast<u32>(__cvta_generic_to_shared(memory))};
  const FirstWeights first{inputs.start + Inputs::bytes};
  const Hidden between{first.start + FirstWeights::bytes};
  const SecondWeights second{between.start + Hidden::bytes};
  Offset row_tile = blockIdx.x;
  const int first_column = take_counter(row_tile, ceil_div(next::columns, tile_columns)) * tile_columns;
  const int warp = warp_number(), own_row = threadIdx.x % 32 / 4, rows = inputs_of(f).count;

  release_next_kernel();
  first.fetch({global<Element>(first_weights(f)), layer::chunks * layer::chunk_bytes / 2, hidden}, 0);
  second.fetch(
      {global<Element>(second_weights(f)), next::chunks * next::chunk_bytes / 2, ceil_div(next::columns, 16) * 16},
      first_column);
  const ChannelValues<2, layer::channel_value_count> early(
      warp, hidden, [&](int value, int column) { return layer::channel_value(f, value, column); });
  const ChannelValues<span, next::channel_value_count> late(
      first_column / 16 + warp, next::columns,
      [&](int value, int column) { return next::channel_value(f, value, column); });
  await_previous_kernel();
  inputs.fetch(inputs_of(f), row_tile * tile_rows);
  commit_copies();
  await_copies<0>();
  __syncthreads();

  if (warp < hidden_groups) {
    f32 sums[8] = {};
    multiply<depth>(sums, inputs, first, warp);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = row_tile * tile_rows + own_row + i % 2 * 8, column = early.column(i / 2);
      const auto pair =
          layer::epilogue<2>(f, sums + 2 * i, 0, min(row, rows - 1), column, hidden, early.packs[i / 2], {});
      OverflowWatch watch;
      layer::watch_results(watch, column, hidden, pair);
      if (row < rows) layer::report_overflow(f, watch, 0, row);
      *reinterpret_cast<u32*>(memory + (between.address(own_row, i % 2, 2 * column) - inputs.start)) =
          column < hidden ? bit_cast<u32>(pair) : 0;
    }
  }
  __syncthreads();

  f32 sums[8] = {};
  multiply<hidden>(sums, between, second, warp);
#pragma unroll
  for (int i = 0; i < 8 / span; ++i) {
    const int row = row_tile * tile_rows + own_row + i % 2 * 8, column = late.column(i / 2);
    if (row >= rows) continue;
    f32 own[span];
#pragma unroll
    for (int j = 0; j < span; ++j) own[j] = sums[2 * i + j / 2 * 4 + j % 2];
    OverflowWatch watch;
    next::store_results(f, 0, row, column, next::columns,
                        next::epilogue<span>(f, own, 0, row, column, next::columns, late.packs[i / 2], {}), watch);
    next::report_overflow(f, watch, 0, row);
  }
}
