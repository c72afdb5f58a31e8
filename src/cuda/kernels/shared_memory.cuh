// Moving tiles into and out of shared memory, which is addressed by 32-bit offsets.
#pragma once

#include "base.cuh"

/// A byte's offset in a tile with rows of `row_bytes`, whose 16-byte pieces are swizzled so that eight rows fall on
/// different banks. TMA uses the same swizzle.
template <int row_bytes>
INLINE u32 swizzled(u32 offset) {
  return offset ^ (offset >> 7 & (row_bytes / 16 - 1)) << 4;
}

/// Starts a cp.async of 16 bytes, or of zeros unless `exists`. This and the next two need sm_80.
INLINE void start_copy(u32 to, const void* from, bool exists) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(exists ? 16 : 0) : "memory");
}

INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

/// Waits until all but this thread's latest `pending` groups of copies have arrived.
template <int pending>
INLINE void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(pending) : "memory");
}

/// 16 rows of 32 bytes across a warp, as mma.sync takes its A operand. Lane l holds bytes 4 (l % 4) onwards of row l /
/// 4 in word 0, of the row 8 below in word 1, and the same 16 bytes further on in words 2 and 3.
using Fragment = u32[4];

/// Lane l gives the address of row l % 16 at byte l / 16 * 16.
template <bool transposed = false>
INLINE void load_fragment(Fragment& words, u32 address) {
#define LOAD_MATRICES(how)                                                               \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])          \
               : "r"(address)                                                            \
               : "memory")
  if constexpr (transposed) {
    LOAD_MATRICES(".trans");
  } else {
    LOAD_MATRICES("");
  }
#undef LOAD_MATRICES
}

/// Trades pairs among the four threads that hold a row, so that each has n adjacent columns.
template <class T, int n>
INLINE void gather_columns(T (&x)[n]) {
#pragma unroll
  for (int bit = 1; bit <= n / 4; ++bit) {
    const bool is_later = threadIdx.x & bit;
#pragma unroll
    for (int i = 0; i < n; ++i) {
      if (i & 2 * bit) continue;
      const T got = __shfl_xor_sync(~0U, is_later ? x[i] : x[i + 2 * bit], bit);
      x[i] = is_later ? got : x[i];
      x[i + 2 * bit] = is_later ? x[i + 2 * bit] : got;
    }
  }
}

/// Adds the product of 16 x 16 and 16 x 8 elements of 16 bits to a thread's four sums. It needs sm_80.
template <class Half>
INLINE void multiply_16x8(f32* sums, const Fragment& a, u32 b_first, u32 b_second) {
#define MULTIPLY(types)                                            \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." types               \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "        \
      "{%0, %1, %2, %3};"                                          \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_first), "r"(b_second))
  if constexpr (same<Half, bf16>) {
    MULTIPLY("bf16.bf16");
  } else {
    MULTIPLY("f16.f16");
  }
#undef MULTIPLY
}
