// op::TopK, with a crew for each row.
#pragma once

#include "shortlist.cuh"

/// For a k of at most `each` for a thread.
template <bool largest, int each, class T>
INLINE void top_k(Crew& crew, const T* row, u32 count, i64* result, u32 k) {
  using Key = decltype(key_of<largest>(row[0], 0));
  __shared__ Key keys[room];
  Shortlist<Key, each> best{keys, k, Key{}, with_digit(no_key<Key>(), 0, 254)};
  best.offer(
      crew, count, [&](u32 i) { return key_of<largest>(row[i], i); }, crew.rank == 0);
  for (u32 i = threadIdx.x; i < k && crew.rank == 0; i += threads) result[i] = static_cast<u32>(keys[i]);
}

/// For any k. The `scratch` holds two lists of `capacity` keys, which is at least k. A longer row is first cut down.
template <bool largest, class T>
INLINE void top_k_by_sorting(Crew& crew, const T* row, u32 count, i64* result, u32 k, u64* scratch, u32 capacity) {
  using Key = decltype(key_of<largest>(row[0], 0));
  Key* const lists = reinterpret_cast<Key*>(scratch);
  Key* const chosen = lists + capacity;
  const auto for_each_key = [&](auto visit) {
#pragma unroll 1
    for (u32 start = crew.own_thread(); start < count; start += in_flight * crew.all_threads()) {
      T elements[in_flight];
#pragma unroll
      for (int j = 0; j < in_flight; ++j) elements[j] = row[min(start + j * crew.all_threads(), count - 1)];
#pragma unroll
      for (int j = 0; j < in_flight; ++j) {
        const u32 i = start + j * crew.all_threads();
        if (i < count) visit(key_of<largest>(elements[j], i));
      }
    }
  };
  const bool is_cut = count > capacity;
  u32 sorted_count = count;
  if (is_cut) {
    u32* const next_place = reinterpret_cast<u32*>(lists);
    if (crew.own_thread() == 0) *next_place = 0;
    const Cut<Key> cut = find_cut<Key>(crew, k, capacity, for_each_key);
    for_each_key([&](const Key& key) {
      if (!(cut.last < key)) chosen[atomicAdd(next_place, 1U)] = key;
    });
    crew.sync();
    sorted_count = cut.count;
  }
  const Key* const sorted =
      sort(crew, sorted_count, lists, capacity, [&](u32 i) { return is_cut ? chosen[i] : key_of<largest>(row[i], i); });
#pragma unroll 4
  for (u32 i = crew.own_thread(); i < k; i += crew.all_threads()) result[i] = static_cast<u32>(sorted[i]);
}
