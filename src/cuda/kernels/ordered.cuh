// The operators whose elements depend on an order: scan, scatter and top-k. Each call handles one row or sample.
#pragma once

#include "scalar.cuh"

template <class T, class Join>
INLINE void scan(const T* row, T* result, Offset count, Join join) {
  auto total = widen(row[0]);
  result[0] = row[0];
  for (Offset i = 1; i < count; ++i) {
    total = join(total, widen(row[i]));
    result[i] = narrow<T>(total);
  }
}

/// A warp owns the elements [first, last) of the result, and each of its threads every 32nd. It looks through the
/// indices 32 at a time, and applies in their order the updates that reach its elements.
template <class T, class Join>
INLINE void scatter(const T* data, const i64* indices, const T* updates, T* result, Offset first, Offset last,
                    Offset count, Offset width, Join join) {
  const int lane = threadIdx.x % 32;
#pragma unroll 8
  for (Offset i = first + lane; i < last; i += 32) result[i] = data[i];
  for (Offset seen = 0; seen < count; seen += 32) {
    const Offset own = seen + lane < count ? indices[seen + lane] * width : last;
    for_each_bit(__ballot_sync(~0U, own < last && own + width > first), [&](int update) {
      const Offset start = __shfl_sync(~0U, own, update);
      const Offset from = op::max(start, first), to = op::min(start + width, last);
      for (Offset i = from + ((lane - from) & 31); i < to; i += 32)
        result[i] = narrow<T>(join(widen(result[i]), widen(updates[(seen + update) * width + (i - start)])));
    });
  }
}

/// An element's place in the sorted order. No two of a row are equal.
struct Rank {
  u64 key;
  u32 position;

  INLINE bool operator<=(const Rank& other) const {
    return key != other.key ? key < other.key : position <= other.position;
  }
};

/// Unsigned bits that ascend as the values do, with NaN last and the two zeros equal.
template <class T>
INLINE u64 ascending_bits(T x) {
  constexpr u64 sign = u64{1} << (8 * sizeof(T) - 1), all = sign | (sign - 1);
  if constexpr (is_real<T>) {
    if (x != x) return all;
    if (x == 0) return sign;
    const u64 bits = same<T, f32> ? __float_as_uint(x) : __double_as_longlong(x);
    return x < 0 ? bits ^ all : bits | sign;
  } else {
    return (static_cast<u64>(x) ^ (static_cast<T>(-1) < T{0} ? sign : 0)) & all;
  }
}

template <class T, bool largest>
struct SortedRow {
  static constexpr int key_bits = 8 * sizeof(decltype(widen(T{})));
  const T* values;
  u32 count;

  INLINE Rank operator[](u32 i) const {
    return {ascending_bits(widen(values[i])) ^ (largest ? ~u64{0} >> (64 - key_bits) : 0), i};
  }

  /// Radix select: finds the element that `skipped` others precede, a byte at a time, first by key and then by
  /// position.
  INLINE Rank find(u32 skipped) const {
    __shared__ u32 histogram[256];
    Rank found{0, 0};
    Rank known{0, 0};  // The bits of `found` that are settled.
    for (int shift = key_bits + 24; shift >= 0; shift -= 8) {
      const bool in_key = shift >= 32;
      if (threadIdx.x < 256) histogram[threadIdx.x] = 0;
      __syncthreads();
      for (u32 i = threadIdx.x; i < count; i += blockDim.x) {
        const Rank rank = (*this)[i];
        if ((rank.key & known.key) != found.key || (rank.position & known.position) != found.position) continue;
        atomicAdd(&histogram[(in_key ? rank.key >> (shift - 32) : rank.position >> shift) & 255], 1U);
      }
      __syncthreads();
      u32 digit = 0;
      while (skipped >= histogram[digit]) skipped -= histogram[digit++];
      if (in_key) {
        found.key |= u64{digit} << (shift - 32);
        known.key |= u64{255} << (shift - 32);
      } else {
        found.position |= digit << shift;
        known.position |= 255U << shift;
      }
      __syncthreads();
    }
    return found;
  }
};

/// A block of at least 256 threads picks the first k in rounds of one for each thread.
template <int threads, class T, bool largest>
INLINE void top_k(const SortedRow<T, largest>& row, i64* result, u32 k) {
  __shared__ Rank picked[threads];
  __shared__ u32 picked_count;
  Rank previous_last{};
  for (u32 done = 0; done < k; done += threads) {
    const u32 wanted = min(k - done, threads);
    if (threadIdx.x == 0) picked_count = 0;
    const Rank last = row.find(done + wanted - 1);
    for (u32 i = threadIdx.x; i < row.count; i += threads) {
      if (row[i] <= last && (done == 0 || !(row[i] <= previous_last))) picked[atomicAdd(&picked_count, 1U)] = row[i];
    }
    __syncthreads();
    if (threadIdx.x < wanted) {
      const Rank mine = picked[threadIdx.x];
      u32 up_to_mine = 0;
      for (u32 i = 0; i < wanted; ++i) up_to_mine += picked[i] <= mine;
      result[done + up_to_mine - 1] = mine.position;
    }
    previous_last = last;
    __syncthreads();
  }
}
