// The arithmetic of the tiled GEMM: one warp's tile over one shared-memory stage, on the CUDA cores or with mma.sync.
//
// A stage holds `step_bytes` of K for each row of A, and after those for each column of B. An operand
// that is *transposed* lies in memory with a row for each K, and keeps that form in the stage. On both paths a lane
// accumulates one row in each 8, and one pair of columns in each 4 pairs. K is taken in order, as words of one f32, two
// f16 or four bytes.
#pragma once

#include "shared_memory.cuh"

constexpr int tile_rows = warps_down * warp_rows, tile_columns = warps_across * warp_columns;
constexpr int down = warp_rows / 8, across = warp_columns / 4;
// Volta's tensor cores have instructions of their own, which are in tiled_volta.cuh.
constexpr bool uses_quad_pairs = uses_tensor_cores && !from_turing && !is_byte<Element>;
constexpr bool uses_wmma = uses_tensor_cores && !from_turing && is_byte<Element>;
/// wmma has no unsigned by signed product, so it gets A less 128, and two more rows hold the sums that make up for
/// that.
constexpr bool shifts_a = uses_wmma && same<Element, u8>;
using Sums = Sum[shifts_a ? down + 2 : down][across];

// mma.sync fixes a lane's row and pair. On the CUDA cores four neighbouring lanes form a square, since 16-byte reads of
// shared memory are twice as fast where they share two addresses.
INLINE int lane_row() {
  if (uses_quad_pairs) return threadIdx.x % 2 + threadIdx.x / 16 % 2 * 2 + threadIdx.x / 4 % 2 * 4;
  return uses_tensor_cores ? threadIdx.x % 32 / 4 : threadIdx.x % 32 / 8 * 2 + threadIdx.x / 2 % 2;
}
INLINE int lane_pair() {
  if (uses_quad_pairs) return threadIdx.x / 2 % 2 + threadIdx.x / 8 % 2 * 2;
  return uses_tensor_cores ? threadIdx.x % 4 : threadIdx.x / 4 % 2 * 2 + threadIdx.x % 2;
}

/// wmma reads no swizzle, so its stage has a plane for each 16 bytes of K, padded to put the planes on different banks.
constexpr int plane_bytes = (tile_rows + tile_columns) * 16 + stage_padding / 4;

/// The offset of `byte` in a stage's row number row + 8 * block, written so that a constant block folds to an
/// immediate.
INLINE u32 in_stage(int row, int block, int byte) {
  if (uses_wmma) return byte / 16 * plane_bytes + (row + 8 * block) * 16;
  return (swizzled<step_bytes>(row * step_bytes) ^ byte) + 8 * block * step_bytes;
}

/// The part of a stage that has `rows` of a transposed operand, from row `first_row` on: swizzled panels side by side.
template <int rows, int first_row>
struct Transposed {
  static constexpr int panel_row_bytes = rows < 64 ? 2 * rows : 128, panel_bytes = step_bytes / 2 * panel_row_bytes;

  INLINE static u32 offset(u32 row, u32 k) {
    return first_row * step_bytes + 2 * row / panel_row_bytes * panel_bytes +
           swizzled<panel_row_bytes>(k * panel_row_bytes + 2 * row % panel_row_bytes);
  }
};

INLINE void add_dot(u32 a, u32 b, f32& sum) { sum = op::fma(__uint_as_float(a), __uint_as_float(b), sum); }

INLINE void add_dot(u32 a, u32 b, i32& sum) {
  if constexpr (same<Element, u8>) {
    asm("dp4a.u32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
  } else {
    asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
  }
}

/// `a` and `b` are the stage's rows at which this warp's rows and columns begin.
INLINE void multiply_on_cuda_cores(Sums& sums, const char* stage, int a, int b) {
  const auto words_at = [&](u32 offset) { return load_pack<4>(reinterpret_cast<const u32*>(stage + offset)); };
#pragma unroll
  for (int byte = 0; byte < step_bytes; byte += 16) {
    Pack<u32, 4> columns[across];
#pragma unroll
    for (int j = 0; j < across; ++j) columns[j] = words_at(in_stage(b + lane_pair() * 2 + j % 2, j / 2, byte));
#pragma unroll
    for (int i = 0; i < down; ++i) {
      const Pack<u32, 4> row = words_at(in_stage(a + lane_row(), i, byte));
#pragma unroll
      for (int k = 0; k < 4 * across; ++k)
        add_dot(row[k / across], columns[k % across][k / across], sums[i][k % across]);
    }
  }
}

#define MMA_16_ROWS(types, kind)                                                                   \
  asm("mma.sync.aligned." types " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : kind(upper[0]), kind(upper[1]), kind(lower[0]), kind(lower[1])                             \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
#define MMA_8_ROWS(types, sums, a, b) \
  asm("mma.sync.aligned." types " {%0, %1}, {%2}, {%3}, {%0, %1};" : "+r"(sums[0]), "+r"(sums[1]) : "r"(a), "r"(b))

/// M = 16, N = 8 and 32 bytes of K. Turing needs several smaller instructions for that.
INLINE void mma(const Fragment& a, const u32 (&b)[2], f32* upper, f32* lower) {
  if constexpr (same<Element, f32>) {
    MMA_16_ROWS("m16n8k8.row.col.f32.tf32.tf32.f32", "+f");
  } else if constexpr (same<Element, u8>) {
    // E4M3. Its accumulators keep only 14 bits, so each instruction's sums are promoted to f32.
    f32* const totals[2] = {upper, lower};
    f32 partial[2][2] = {};
    upper = partial[0], lower = partial[1];
    MMA_16_ROWS("m16n8k32.row.col.f32.e4m3.e4m3.f32", "+f");
#pragma unroll
    for (int i = 0; i < 4; ++i) totals[i / 2][i % 2] += partial[i / 2][i % 2];
  } else if constexpr (same<Element, bf16>) {
    MMA_16_ROWS("m16n8k16.row.col.f32.bf16.bf16.f32", "+f");
  } else if constexpr (from_ampere) {
    MMA_16_ROWS("m16n8k16.row.col.f32.f16.f16.f32", "+f");
  } else {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
          : "+f"(upper[0]), "+f"(upper[1]), "+f"(lower[0]), "+f"(lower[1])
          : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(b[half]));
    }
  }
}

INLINE void mma(const Fragment& a, const u32 (&b)[2], i32* upper, i32* lower) {
  if constexpr (from_ampere && same<Element, u8>) {
    MMA_16_ROWS("m16n8k32.row.col.s32.u8.s8.s32", "+r");
  } else if constexpr (from_ampere) {
    MMA_16_ROWS("m16n8k32.row.col.s32.s8.s8.s32", "+r");
  } else {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      i32* const rows = i % 2 == 0 ? upper : lower;
      if constexpr (same<Element, u8>) {
        MMA_8_ROWS("m8n8k16.row.col.s32.u8.s8.s32", rows, a[i], b[i / 2]);
      } else {
        MMA_8_ROWS("m8n8k16.row.col.s32.s8.s8.s32", rows, a[i], b[i / 2]);
      }
    }
  }
}
#undef MMA_16_ROWS
#undef MMA_8_ROWS

/// A warp's fragments for 32 bytes of K. `a` and `b` are the stage's rows at which its rows and columns begin.
struct Slice {
  Fragment rows[ceil_div(down, 2)], columns[across / 4];

  template <bool is_transposed, int count, int first_row>
  INLINE static void load(Fragment& words, const char* stage, int first, int block, int byte) {
    const int lane = threadIdx.x % 32;
    const u32 offset = is_transposed ? Transposed<count, first_row>::offset(first - first_row + 8 * block + (lane & 8),
                                                                            byte / 2 + lane / 16 * 8 + lane % 8)
                                     : in_stage(first + lane % 16, block, byte + lane / 16 * 16);
    load_fragment<is_transposed>(words, __cvta_generic_to_shared(stage) + offset);
  }

  /// Rounds to the nearest TF32, since the tensor cores would truncate.
  INLINE static void round(Fragment& words) {
    if constexpr (same<Element, f32>) {
      for (u32& word : words) asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(word) : "f"(__uint_as_float(word)));
    }
  }

  INLINE void load(const char* stage, int a, int b, int byte) {
#pragma unroll
    for (int j = 0; j < across / 4; ++j)
      load<b_is_transposed, tile_columns, tile_rows>(columns[j], stage, b, 2 * j, byte);
#pragma unroll
    for (int i = 0; i < down / 2; ++i) load<a_is_transposed, tile_rows, 0>(rows[i], stage, a, 2 * i, byte);
  }

  INLINE void multiply(Sums& sums) {
#pragma unroll
    for (Fragment& words : columns) round(words);
#pragma unroll
    for (int i = 0; i < down / 2; ++i) {
      round(rows[i]);
#pragma unroll
      for (int j = 0; j < across / 2; ++j)
        mma(rows[i], {columns[j / 2][j % 2], columns[j / 2][j % 2 + 2]}, &sums[2 * i][2 * j], &sums[2 * i + 1][2 * j]);
    }
  }
};

INLINE void multiply_on_tensor_cores(Sums& sums, const char* stage, int a, int b) {
#pragma unroll
  for (int byte = 0; byte < step_bytes; byte += 32) {
    Slice slice;
    slice.load(stage, a, b, byte);
    slice.multiply(sums);
  }
}
