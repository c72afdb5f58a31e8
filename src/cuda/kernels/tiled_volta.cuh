// The tiled GEMM's arithmetic on the tensor cores of Volta and Xavier, which have no ldmatrix. Both kinds work in
// blocks of 16 x 16, of which a lane has 8 accumulators. `a` and `b` are the stage's rows at which the warp's rows and
// columns begin.
#pragma once

#include "tiled_sums.cuh"

#define BLOCK_OF_SUMS(kind, i, j)                                                                   \
  kind(sums[2 * i][4 * j]), kind(sums[2 * i][4 * j + 1]), kind(sums[2 * i + 1][4 * j]),             \
      kind(sums[2 * i + 1][4 * j + 1]), kind(sums[2 * i][4 * j + 2]), kind(sums[2 * i][4 * j + 3]), \
      kind(sums[2 * i + 1][4 * j + 2]), kind(sums[2 * i + 1][4 * j + 3])
#define EIGHT "{%0, %1, %2, %3, %4, %5, %6, %7}"

/// FP16 by mma.m8n8k4. Each pair of quads, 16 lanes apart, multiplies a quarter of the block, and each lane gives it
/// one row and one column.
template <class T>
INLINE void multiply_in_quad_pairs(T& sums, const char* stage, int a, int b) {
  const int lane = threadIdx.x % 32;
  const int row = lane / 16 * 8 + lane % 8;
  const int column = lane / 16 * 8 + lane_pair() * 2 + lane % 2;
  const auto words_at = [&](u32 offset) { return load_pack<4>(reinterpret_cast<const u32*>(stage + offset)); };
#pragma unroll
  for (int byte = 0; byte < step_bytes; byte += 16) {
    Pack<u32, 4> rows[ceil_div(down, 2)], columns[across / 4];
#pragma unroll
    for (int i = 0; i < down / 2; ++i) rows[i] = words_at(in_stage(a + row, 2 * i, byte));
#pragma unroll
    for (int j = 0; j < across / 4; ++j) columns[j] = words_at(in_stage(b + column, 2 * j, byte));
#pragma unroll
    for (int k = 0; k < 4; k += 2) {
#pragma unroll
      for (int block = 0; block < down / 2 * (across / 4); ++block) {
        const int i = block / (across / 4), j = block % (across / 4);
        asm("mma.sync.aligned.m8n8k4.row.col.f32.f16.f16.f32 " EIGHT ", {%8, %9}, {%10, %11}, " EIGHT ";"
            : BLOCK_OF_SUMS("+f", i, j)
            : "r"(rows[i][k]), "r"(rows[i][k + 1]), "r"(columns[j][k]), "r"(columns[j][k + 1]));
      }
    }
  }
}

/// INT8 by wmma, the only way to Xavier's integer tensor cores. Which lane holds which sum is not documented.
template <class T>
INLINE void multiply_by_wmma(T& sums, const char* stage, int a, int b) {
  constexpr u32 sign_bits = 0x80808080;
  const u32 start = __cvta_generic_to_shared(stage);
#define LOAD(operand, words, first, block)                                     \
  asm volatile("wmma.load." operand ".m16n16k16.shared.s8 {%0, %1}, [%2], 16;" \
               : "=r"(words[0]), "=r"(words[1])                                \
               : "r"(start + in_stage(first, 2 * block, byte))                 \
               : "memory")
#pragma unroll
  for (int byte = 0; byte < step_bytes; byte += 16) {
    u32 columns[across / 4][2];
#pragma unroll
    for (int j = 0; j < across / 4; ++j) LOAD("b.sync.aligned.col", columns[j], b, j);
#pragma unroll
    for (int i = 0; i < down / 2 + shifts_a; ++i) {
      u32 rows[2] = {};
      if (i < down / 2) LOAD("a.sync.aligned.row", rows, a, i);
      if (shifts_a) rows[0] ^= sign_bits, rows[1] ^= sign_bits;
#pragma unroll
      for (int j = 0; j < across / 4; ++j) {
        asm("wmma.mma.sync.aligned.row.col.m16n16k16.s32.s8.s8.s32 " EIGHT ", {%8, %9}, {%10, %11}, " EIGHT ";"
            : BLOCK_OF_SUMS("+r", i, j)
            : "r"(rows[0]), "r"(rows[1]), "r"(columns[j][0]), "r"(columns[j][1]));
      }
    }
  }
#undef LOAD
}

/// Moves wmma's sums, through shared memory, to the lanes that have them on every other path.
template <class T>
INLINE void settle_wmma_sums(T& sums, char* shared) {
  i32* const block = reinterpret_cast<i32*>(shared) + threadIdx.x / 32 * 256;
  __syncthreads();
#pragma unroll
  for (int i = 0; i < down / 2; ++i) {
#pragma unroll
    for (int j = 0; j < across / 4; ++j) {
#pragma unroll
      for (int n = 0; shifts_a && n < 8; ++n) {
        auto& sum = sums[2 * i + n / 4][4 * j + n % 4];
        sum = op::sub(sum, sums[down * shifts_a + n / 4][4 * j + n % 4]);
      }
      asm volatile("wmma.store.d.sync.aligned.row.m16n16k16.shared.s32 [%8], " EIGHT ", 16;" ::BLOCK_OF_SUMS("r", i, j),
                   "r"(u32(__cvta_generic_to_shared(block)))
                   : "memory");
      __syncwarp();
#pragma unroll
      for (int n = 0; n < 8; ++n)
        sums[2 * i + n / 4][4 * j + n % 4] =
            block[(n / 4 * 8 + lane_row()) * 16 + n / 2 % 2 * 8 + lane_pair() * 2 + n % 2];
      __syncwarp();
    }
  }
}
#undef EIGHT
#undef BLOCK_OF_SUMS
