// A GEMM for any convolution or matrix product on any GPU. generate/tiled/product.cpp prints operands and constants.
//
// A block computes one tile. Its operands pass through a ring of shared-memory stages, the later ones filling while the
// first is multiplied. Every tile accumulates in order of K, with no split-K, so all give the same bits.
#pragma once

#include "tiled_sums.cuh"
#include "tiled_volta.cuh"

constexpr int threads = 32 * warps_down * warps_across;
constexpr int step_pieces = step_bytes / 16, step_elements = step_pieces * piece_elements;
constexpr int stage_bytes = (tile_rows + tile_columns) * step_bytes + stage_padding;

/// A thread stores this many adjacent columns. They are permuted on their way into a stage so that its accumulators
/// have those, but for a transposed B's, which the threads trade at the end.
constexpr int widest_span = across * sizeof(Stored) < 16 ? across : 16 / sizeof(Stored);
constexpr int span = !b_is_transposed ? widest_span : widest_span >= 8 ? 8 : 2;
INLINE int column_in_row(int row) {
  if (b_is_transposed) return row;
  return row / (4 * span) * (4 * span) + row % 8 / 2 * span + row % (4 * span) / 8 * 2 + row % 2;
}

/// Adds one stage's products by the instructions that the generator chose.
INLINE void multiply_stage(Sums& sums, const char* stage, int a_top, int b_top) {
  if constexpr (uses_quad_pairs) {
    multiply_in_quad_pairs(sums, stage, a_top, b_top);
  } else if constexpr (uses_wmma) {
    multiply_by_wmma(sums, stage, a_top, b_top);
  } else if constexpr (uses_tensor_cores) {
    multiply_on_tensor_cores(sums, stage, a_top, b_top);
  } else {
    multiply_on_cuda_cores(sums, stage, a_top, b_top);
  }
}

/// Loads one operand's tile for a step of K into a stage: by cp.async where it can, else through registers. Those have
/// a slot for each step that is in flight.
template <class Row, int rows, int first_row, bool rows_are_neighbours, bool is_transposed>
struct Carrier {
  static constexpr int share = ceil_div(rows * step_pieces, threads);
  static constexpr bool copies = from_ampere && !fills_in_bursts && Row::is_copyable;
  Row sources[share];
  decltype(read_piece(Row{}, 0, 0)) pieces[fills_in_bursts ? stages : 1][share];

  // Adjacent threads take adjacent addresses, so that the loads coalesce.
  INLINE static int row(int i) {
    if (is_transposed) return threadIdx.x * piece_elements % rows;
    return rows_are_neighbours ? (threadIdx.x + i * threads) % rows
                               : threadIdx.x / step_pieces + i * (threads / step_pieces);
  }
  INLINE static int place(int i) {
    return rows_are_neighbours ? (threadIdx.x + i * threads) / rows : threadIdx.x % step_pieces;
  }
  /// Where piece i starts along K, within the step.
  INLINE static int k_of(int i) {
    return is_transposed ? (threadIdx.x + i * threads) * piece_elements / rows : place(i) * piece_elements;
  }
  INLINE static bool has_share() { return rows * step_pieces >= threads || threadIdx.x < rows * step_pieces; }
  /// In mma.m8n8k4 neighbouring lanes feed rows of A that are 8 apart. Swapping two bits puts them on different banks.
  INLINE static int stage_row(int row) {
    return uses_quad_pairs && first_row == 0 ? (row & ~10) | (row & 2) << 2 | (row & 8) >> 2 : first_row + row;
  }
  INLINE static u32 destination(int i) {
    if (is_transposed) return Transposed<rows, first_row>::offset(row(i), k_of(i));
    return rows_are_neighbours ? in_stage(stage_row(row(i)), 0, 16 * place(i))
                               : in_stage(stage_row(row(0)), i * threads / step_pieces / 8, 16 * place(0));
  }

  INLINE void fetch(char* stage, int first, int depth, int slot = 0) {
#pragma unroll
    for (int i = 0; has_share() && i < share; ++i) {
      if constexpr (copies) {
        const auto spot = sources[i].spot(first + k_of(i), depth);
        start_copy(__cvta_generic_to_shared(stage) + destination(i), spot.address, spot.exists);
      } else {
        pieces[slot][i] = read_piece(sources[i], first + k_of(i), depth);
      }
    }
  }

  INLINE void deliver(char* stage, int slot = 0) const {
#pragma unroll
    for (int i = 0; !copies && has_share() && i < share; ++i)
      *reinterpret_cast<uint4*>(stage + destination(i)) = widened(pieces[slot][i]);
  }

  INLINE void fill(char* stage, int first, int depth) {
    if (first >= depth) return;
    fetch(stage, first, depth);
    deliver(stage);
  }
};

struct Ring {
  char* start;
  int full = 0, empty = (stages - 1) * stage_bytes;

  /// Waits until the next stage is full, and all threads have finished with the one before it.
  INLINE static void await() {
    if (from_ampere) await_copies<stages - 2>();
    __syncthreads();
  }

  INLINE void advance() {
    empty = full;
    full = full == (stages - 1) * stage_bytes ? 0 : full + stage_bytes;
  }
};

/// Fills all stages but the last. Weights need not wait for the kernel before.
template <class A, class B>
INLINE void prime_ring(char* ring, A& a, B& b, int depth) {
  if (!b_is_constant) await_previous_kernel();
#pragma unroll 1
  for (int stage = 0; stage < stages - 1; ++stage) b.fill(ring + stage * stage_bytes, stage * step_elements, depth);
  if (b_is_constant) await_previous_kernel();
#pragma unroll 1
  for (int stage = 0; stage < stages - 1; ++stage) {
    a.fill(ring + stage * stage_bytes, stage * step_elements, depth);
    if (from_ampere) commit_copies();
  }
}

/// `a_top` and `b_top` are the rows of a stage at which this warp's rows and columns begin.
template <class A, class B>
INLINE void multiply_by_stages(Sums& sums, Ring ring, A& a, B& b, int depth, int a_top, int b_top) {
  prime_ring(ring.start, a, b, depth);
#pragma unroll 1
  for (int first = 0; first < depth; first += step_elements, ring.advance()) {
    ring.await();
    const int ahead = first + (stages - 1) * step_elements;
    if (ahead < depth) {
      a.fetch(ring.start + ring.empty, ahead, depth);
      b.fetch(ring.start + ring.empty, ahead, depth);
    }
    if (from_ampere) commit_copies();
    multiply_stage(sums, ring.start + ring.full, a_top, b_top);
    if (ahead < depth) {
      a.deliver(ring.start + ring.empty);
      b.deliver(ring.start + ring.empty);
    }
  }
}

/// The same main loop for operands that both use cp.async, with double-buffered fragments: each slice is read while the
/// one before it is multiplied.
template <class A, class B>
INLINE void multiply_reading_ahead(Sums& sums, Ring ring, A& a, B& b, int depth, int a_top, int b_top) {
  // The largest tiles fetch zeros past the end of K: without a branch, their many copies interleave with the mma.sync.
  const bool runs_over = down * across >= 128 && (stages - 1) * step_elements < depth;
  Slice slices[2];
  prime_ring(ring.start, a, b, depth);
  ring.await();
  slices[0].load(ring.start, a_top, b_top, 0);
#pragma unroll 1
  for (int first = 0; first < depth; first += step_elements) {
    slices[1].load(ring.start + ring.full, a_top, b_top, 32);
    if (const int ahead = first + (stages - 1) * step_elements; runs_over || ahead < depth) {
      a.fetch(ring.start + ring.empty, ahead, depth);
      b.fetch(ring.start + ring.empty, ahead, depth);
    }
    commit_copies();
    slices[0].multiply(sums);
#pragma unroll
    for (int i = 2; i < step_bytes / 32; ++i) {
      slices[i % 2].load(ring.start + ring.full, a_top, b_top, 32 * i);
      slices[1 - i % 2].multiply(sums);
    }
    ring.await();
    ring.advance();
    if (runs_over || first + step_elements < depth) slices[0].load(ring.start + ring.full, a_top, b_top, 0);
    slices[1].multiply(sums);
  }
  if (runs_over) await_copies<0>();
}

/// The main loop for small tiles that cannot use cp.async. Such a tile multiplies a step far sooner than a load
/// arrives, so the loads for all stages are in flight together, in registers, while the stages' last contents are
/// multiplied.
template <class A, class B>
INLINE void multiply_in_bursts(Sums& sums, char* ring, A& a, B& b, int depth, int a_top, int b_top) {
  constexpr int burst_elements = stages * step_elements;
  const auto fetch = [&](auto& operand, int first) {
#pragma unroll
    for (int i = 0; i < stages; ++i) operand.fetch(nullptr, first + i * step_elements, depth, i);
  };
  if (!b_is_constant) await_previous_kernel();
  fetch(b, 0);
  if (b_is_constant) await_previous_kernel();
  fetch(a, 0);
#pragma unroll 1
  for (int first = 0; first < depth; first += burst_elements) {
#pragma unroll
    for (int i = 0; i < stages; ++i) b.deliver(ring + i * stage_bytes, i);
#pragma unroll
    for (int i = 0; i < stages; ++i) a.deliver(ring + i * stage_bytes, i);
    __syncthreads();
    if (first + burst_elements < depth) {
      fetch(b, first + burst_elements);
      fetch(a, first + burst_elements);
    }
#pragma unroll
    for (int i = 0; i < stages; ++i) {
      if (depth % burst_elements == 0 || first + i * step_elements < depth)
        multiply_stage(sums, ring + i * stage_bytes, a_top, b_top);
    }
    if (first + burst_elements < depth) __syncthreads();
  }
}

#ifdef USES_WGMMA
#include "tiled_wgmma.cuh"
#endif

/// `row` and `column` are this thread's first.
INLINE void finish_tile(const Frame& f, Sums& sums, Offset matrix, Offset row, int column, const Sizes& sizes) {
  constexpr int groups = across / span;
  Pack<Stored, span> packs[down][groups];  // All before any store, so that the epilogue's loads overlap.
#pragma unroll
  for (int i = 0; i < down * groups; ++i) {
    auto& own = reinterpret_cast<Sum(&)[span]>(sums[i / groups][i % groups * span]);
    if constexpr (b_is_transposed) gather_columns(own);
    packs[i / groups][i % groups] = epilogue<span>(f, own, matrix, op::min(row + i / groups * 8, sizes.rows - 1),
                                                   column + i % groups * 4 * span, sizes.columns);
  }
  u32 overflowed = 0;
#pragma unroll
  for (int i = 0; i < down; ++i) {
    if (row + i * 8 >= sizes.rows) continue;
    OverflowWatch watch;
#pragma unroll
    for (int group = 0; group < groups; ++group)
      store_results(f, matrix, row + i * 8, column + group * 4 * span, sizes.columns, packs[i][group], watch);
    overflowed |= u32{watch.has_overflowed()} << i;
  }
  for_each_bit(overflowed, [&](int i) { fail_overflow_check(f, matrix, row + i * 8); });
}

extern "C" __global__ void __launch_bounds__(threads, blocks_per_sm) run(const Frame given) {
  const Frame& f = own_frame(given);
  extern __shared__ __align__(1024) char ring[];
  const Sizes sizes = sizes_of(f);
  Offset matrix = block_number(f);
  const int first_column = take_counter(matrix, ceil_div(sizes.columns, tile_columns)) * tile_columns;
  const Offset first_row = take_counter(matrix, ceil_div(sizes.rows, tile_rows)) * tile_rows;

  // Rows and columns past the end repeat the last, or the last piece of them, and are not stored.
  const Offset last_row = sizes.rows - (a_is_transposed ? piece_elements : 1);
  const int last_column = sizes.columns - (b_is_transposed ? piece_elements : 1);
  Carrier<decltype(a_row(f, 0, 0)), tile_rows, 0, a_rows_are_neighbours, a_is_transposed> a;
  Carrier<decltype(b_column(f, 0, 0)), tile_columns, tile_rows, b_columns_are_neighbours, b_is_transposed> b;
#pragma unroll
  for (int i = 0; i < a.share; ++i) a.sources[i] = a_row(f, matrix, op::min(first_row + a.row(i), last_row));
#pragma unroll
  for (int i = 0; i < b.share; ++i)
    b.sources[i] = b_column(f, matrix, min(first_column + column_in_row(b.row(i)), last_column));

  release_next_kernel();
  const int warp_row = threadIdx.x / 32 / warps_across * warp_rows;
  const int warp_column = threadIdx.x / 32 % warps_across * warp_columns;
  Sums sums = {};
#ifdef USES_WGMMA
  multiply_by_warpgroups(sums, {ring}, a, b, sizes.depth);
#else
  if constexpr (fills_in_bursts) {
    multiply_in_bursts(sums, ring, a, b, sizes.depth, warp_row, tile_rows + warp_column);
  } else if constexpr (reads_ahead) {
    multiply_reading_ahead(sums, {ring}, a, b, sizes.depth, warp_row, tile_rows + warp_column);
  } else {
    multiply_by_stages(sums, {ring}, a, b, sizes.depth, warp_row, tile_rows + warp_column);
  }
#endif
  if constexpr (uses_wmma) settle_wmma_sums(sums, ring);
  finish_tile(f, sums, matrix, first_row + warp_row + lane_row(), first_column + warp_column + lane_pair() * span,
              sizes);
}
