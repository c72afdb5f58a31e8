// Finding the smallest of many keys. The generator has defined the `room` for keys in shared memory, how many a
// thread has `in_flight`, and the `longest_alone` list, which is not worth a crew's barrier.
#pragma once

#include "sort.cuh"

/// There are `count` keys up to `last`.
template <class Key>
struct Cut {
  Key last;
  u32 count;
};

constexpr int bin_count = 256;
__shared__ u32 bins[bin_count];

/// Adds the other members' bins to this one's.
INLINE void pool_bins(Crew& crew) {
  u32* const all = crew.mail<u32>();
  for (u32 bin = threadIdx.x; bin < bin_count; bin += threads) all[crew.rank * bin_count + bin] = bins[bin];
  crew.sync();
#pragma unroll 8
  for (u32 i = threadIdx.x; i < crew.size * bin_count; i += threads)
    atomicAdd(&bins[i % bin_count], i / bin_count == crew.rank ? 0 : all[i]);
  __syncthreads();
}

/// The bin that holds key number `wanted`, from 1, and the counts before it and up to its end.
struct Bin {
  u32 digit, before, through;
};

INLINE Bin bin_of(u32 wanted) {
  constexpr int each = bin_count / 32;
  __shared__ Bin found;
  if (threadIdx.x < 32) {
    u32 own[each], through = 0;
#pragma unroll
    for (int j = 0; j < each; ++j) through += own[j] = bins[each * threadIdx.x + j];
#pragma unroll
    for (u32 distance = 1; distance < 32; distance *= 2) {
      const u32 earlier = __shfl_up_sync(~0U, through, distance);
      if (threadIdx.x >= distance) through += earlier;
    }
#pragma unroll
    for (int j = each - 1; j >= 0; through -= own[j--]) {
      if (through - own[j] < wanted && wanted <= through) found = {each * threadIdx.x + j, through - own[j], through};
    }
  }
  __syncthreads();
  return found;
}

/// Radix select: cuts after `fewest` to `most` of the crew's keys. for_each_key(visit) visits those of this thread.
template <class Key, class ForEachKey>
INLINE Cut<Key> find_cut(Crew& crew, u32 fewest, u32 most, ForEachKey for_each_key) {
  Key low{}, high = no_key<Key>();
  u32 below = 0;
#pragma unroll 1
  for (int place = digit_count<Key> - 1;; --place) {
    for (u32 bin = threadIdx.x; bin < bin_count; bin += threads) bins[bin] = 0;
    __syncthreads();
    for_each_key([&](const Key& key) {
      if (!(key < low) && !(high < key)) atomicAdd(&bins[digit_of(key, place)], 1U);
    });
    __syncthreads();
    if (crew.size > 1) pool_bins(crew);
    const Bin bin = bin_of(fewest - below);
    low = with_digit(low, place, bin.digit);
    high = with_digit(high, place, bin.digit);
    if (below + bin.through <= most) return {high, below + bin.through};
    below += bin.before;
  }
}

/// The `wanted` smallest keys from `first` to `last` among those offered, which are read once. That is at most `each`
/// for a thread, and at most half the room unless all keys fit there. `last` is less than no_key, and falls as the list
/// fills. All threads make each call together.
template <class Key, int each>
struct Shortlist {
  static constexpr u32 at_once = in_flight * threads;

  Key* keys;  ///< In shared memory.
  u32 wanted;
  Key first, last;
  u32 count = 0;

  /// Offers key(i) for each i below `end`, and sorts the list. Members shortlist a slice each, and then the best of all
  /// slices, so they end with the same list. Unless it `needs_list`, a member only helps.
  template <class KeyOf>
  INLINE void offer(Crew& crew, u32 end, KeyOf key, bool needs_list = true) {
    // At the square root, the two steps take equally long.
    const u32 slices = end <= longest_alone
                           ? 1
                           : min(min(crew.size, ceil_div(end, at_once)), 1 + static_cast<u32>(sqrtf(end / wanted)));
    const u32 slice = slices > 1 ? crew.rank : 0, length = ceil_div(end, slices);
    if (slice > 0) count = 0;
    take(min(slice * length, end), min(slice * length + length, end), key);
    if (slices > 1) {
      Key* const all = crew.mail<Key>();
      for (u32 i = threadIdx.x; i < wanted && slice < slices; i += threads)
        all[slice * wanted + i] = i < count ? keys[i] : no_key<Key>();
      crew.sync();
      count = 0;
      take(0, needs_list ? slices * wanted : 0, [&](u32 i) { return all[i]; });
    }
    sort_in_block<each>(keys, count);
    if (count == wanted) last = keys[wanted - 1];
  }

 private:
  INLINE static u32& next_place() {
    __shared__ u32 place;
    return place;
  }

  template <class KeyOf>
  INLINE void take(u32 begin, u32 end, KeyOf key) {
    if (threadIdx.x == 0) next_place() = count;
    __syncthreads();
#pragma unroll 1
    for (u32 start = begin; start < end; start += at_once) {
      Key offers[in_flight];
#pragma unroll
      for (int j = 0; j < in_flight; ++j) {
        const u32 i = start + j * threads + threadIdx.x;
        const Key offered = key(min(i, end - 1));
        offers[j] = i < end && !(offered < first) ? offered : no_key<Key>();
      }
      const bool is_last = end - start <= at_once;
      if (__syncthreads_and(append(offers)) && !is_last) continue;
      count = next_place();
      __syncthreads();
      if (count > wanted) cut(offers, is_last ? wanted : wanted + room / 8);  // A rough cut takes fewer digits.
    }
  }

  /// Moves the `offers` up to `last` into the list, and says whether all have fitted.
  template <int n>
  INLINE bool append(Key (&offers)[n]) const {
    bool all_fit = true;
#pragma unroll
    for (int j = 0; j < n; ++j) {
      if (last < offers[j]) continue;
      const u32 place = atomicAdd(&next_place(), 1U);
      all_fit &= place < room;
      if (place >= room) continue;
      keys[place] = offers[j];
      offers[j] = no_key<Key>();
    }
    return all_fit;
  }

  /// Keeps the best of the list and of the `offers` that did not fit, and at `most` that many.
  INLINE void cut(const Key (&offers)[in_flight], u32 most) {
    constexpr int listed = room / threads;
    Key own[listed + in_flight];
#pragma unroll
    for (int j = 0; j < listed; ++j)
      own[j] = threadIdx.x + j * threads < count ? keys[threadIdx.x + j * threads] : no_key<Key>();
#pragma unroll
    for (int j = 0; j < in_flight; ++j) own[listed + j] = offers[j];
    if (threadIdx.x == 0) next_place() = 0;
    Crew alone;
    const Cut<Key> found = find_cut<Key>(alone, wanted, most, [&](auto visit) {
#pragma unroll
      for (const Key& key : own) {
        if (!(last < key)) visit(key);
      }
    });
    if (found.last < last) last = found.last;
    count = found.count;
    append(own);
    __syncthreads();
  }
};
