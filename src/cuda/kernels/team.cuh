// Reductions: a thread's partial results, and combining those of a team of threads.
#pragma once

#include "scalar.cuh"

/// A running maximum for each of n bytes. They are compared as the upper halves of pairs of 16-bit numbers.
template <int n>
struct LargestBytes {
  u32 even[n / 4] = {}, odd[n / 4] = {};

  INLINE void take(const Pack<u8, n>& bytes) {
    const auto words = bit_cast<Pack<u32, n / 4>>(bytes);
#pragma unroll
    for (int i = 0; i < n / 4; ++i) {
      even[i] = __vmaxu2(even[i], words[i] << 8);
      odd[i] = __vmaxu2(odd[i], words[i]);
    }
  }

  INLINE u8 operator[](int i) const { return (i % 2 == 0 ? even : odd)[i / 4] >> (i & 2 ? 24 : 8); }
};

template <class T>
INLINE T from_partner(T x, int distance) {
  if constexpr (sizeof(T) < 4) {
    return static_cast<T>(__shfl_xor_sync(~0U, static_cast<int>(x), distance));
  } else {
    return __shfl_xor_sync(~0U, x, distance);
  }
}

/// A team is `members` threads of a block of `threads`, `spacing` apart; all three are powers of two. The first
/// member, or `for_all` of them, ends with the result, joined in an order that depends on nothing but those numbers.
template <int threads, int members, int spacing, bool for_all, class T, int n, class Join>
INLINE void join_team(T (&partial)[n], Join join) {
  constexpr int reach = members * spacing;
#pragma unroll
  for (int distance = spacing; distance < reach && distance < 32; distance *= 2) {
#pragma unroll
    for (int i = 0; i < n; ++i) partial[i] = join(partial[i], from_partner(partial[i], distance));
  }
  if constexpr (members > 1 && reach > 32) {
    constexpr int step = spacing > 32 ? spacing : 32;
    extern __shared__ __align__(16) char team_memory[];
    T(*const exchange)[threads] = reinterpret_cast<T(*)[threads]>(team_memory);
#pragma unroll
    for (int i = 0; i < n; ++i) exchange[i][threadIdx.x] = partial[i];
    __syncthreads();
    const int first = threadIdx.x / reach * reach + threadIdx.x % spacing;
#pragma unroll
    for (int i = 0; i < n; ++i) {
      if (!for_all && first != threadIdx.x) break;
      partial[i] = exchange[i][first];
#pragma unroll
      for (int other = step; other < reach; other += step) partial[i] = join(partial[i], exchange[i][first + other]);
    }
    if constexpr (for_all) __syncthreads();
  }
}

/// What `join_team` gives, by one thread that has the partial results of all the members.
template <int spacing, class T, int members, class Join>
INLINE T join_as_team(T (&partial)[members], Join join) {
  constexpr int in_a_warp = members * spacing <= 32 ? members : spacing >= 32 ? 1 : 32 / spacing;
#pragma unroll
  for (int distance = 1; distance < in_a_warp; distance *= 2) {
#pragma unroll
    for (int i = 0; i < members; i += 2 * distance) partial[i] = join(partial[i], partial[i + distance]);
  }
#pragma unroll
  for (int i = in_a_warp; i < members; i += in_a_warp) partial[0] = join(partial[0], partial[i]);
  return partial[0];
}
