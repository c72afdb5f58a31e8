// Merge sort. A block merges in shared memory, which has `room` for a tile of keys, and a crew shares out the tiles.
#pragma once

#include "crew.cuh"
#include "keys.cuh"

/// Two sorted runs that meet at `middle`.
struct RunPair {
  u32 start, middle, end;

  /// Those around position `i`, where `count` keys lie in runs of a `length` that is a power of two.
  INLINE static RunPair around(u32 i, u32 length, u32 count) {
    const u32 start = i & ~(2 * length - 1);
    return {start, min(start + length, count), min(start + 2 * length, count)};
  }
};

/// Merges the runs pair_of(i) of at most `each` keys for a thread. Each key finds its place by a binary search of the
/// other run, which is shorter than twice `first_step`. No pair's `middle` is 0.
template <int each, class Key, class PairOf>
INLINE void merge_in_block(Key* keys, u32 count, u32 first_step, PairOf pair_of) {
  Key own[each];
  u32 found[each], end[each];
#pragma unroll
  for (int j = 0; j < each; ++j) {
    const u32 i = threadIdx.x + j * threads;
    const RunPair pair = pair_of(i);
    own[j] = keys[i];
    found[j] = i < pair.middle ? pair.middle : pair.start;
    end[j] = i < pair.middle ? pair.end : pair.middle;
  }
#pragma unroll 1
  for (u32 step = threadIdx.x < count ? first_step : 0; step > 0; step /= 2) {
#pragma unroll
    for (int j = 0; j < each; ++j) {
      const u32 next = min(found[j] + step, end[j]);
      found[j] = keys[next - 1] < own[j] ? next : found[j];
    }
  }
  __syncthreads();
#pragma unroll
  for (int j = 0; j < each; ++j) {
    const u32 i = threadIdx.x + j * threads;
    if (i < count) keys[i + found[j] - pair_of(i).middle] = own[j];
  }
  __syncthreads();
}

template <int each, class Key>
INLINE void sort_in_block(Key* keys, u32 count) {
#pragma unroll 1
  for (u32 length = 1; length < count; length *= 2)
    merge_in_block<each>(keys, count, length, [&](u32 i) { return RunPair::around(i, length, count); });
}

/// How many keys of the first run are among the `wanted` smallest of both. A warp tries 32 answers at a time.
template <class Key>
INLINE u32 share_of_first_run(const Key* keys, const RunPair& pair, u32 wanted) {
  u32 low = wanted - min(wanted, pair.end - pair.middle), high = min(wanted, pair.middle - pair.start);
  while (low < high) {
    const u32 step = ceil_div(high - low, 32), tried = low + threadIdx.x % 32 * step;
    const u32 too_few =
        __popc(__ballot_sync(~0U, tried < high && keys[pair.start + tried] < keys[pair.middle + (wanted - 1 - tried)]));
    high = min(high, low + too_few * step);
    if (too_few > 0) low += (too_few - 1) * step + 1;
  }
  return low;
}

/// Sorts key(i) for i below `count`, back and forth between two `lists` of `capacity` keys, and gives all members the
/// one that has the result. The keys may come from the second. A block has at least two warps.
template <class Key, class KeyOf>
INLINE const Key* sort(Crew& crew, u32 count, Key* lists, u32 capacity, KeyOf key) {
  constexpr int each = room / threads;
  __shared__ Key tile[room];
  __shared__ u32 shares[warps];
  u32 written = 0;  // Where the list that is being written starts.
  const auto for_each_tile = [&](auto fill) {
    for (u32 first = crew.rank * room; first < count; first += crew.size * room) {
      const u32 size = min(count - first, u32{room});
      fill(first, size);
      for (u32 i = threadIdx.x; i < size; i += threads) lists[written + first + i] = tile[i];
    }
    crew.sync();
  };
  const auto load = [&](u32 size, auto key_at) {
#pragma unroll
    for (int j = 0; j < each; ++j) tile[threadIdx.x + j * threads] = key_at(min(threadIdx.x + j * threads, size - 1));
    __syncthreads();
  };

  for_each_tile([&](u32 first, u32 size) {
    load(size, [&](u32 i) { return key(first + i); });
    sort_in_block<each>(tile, size);
  });
#pragma unroll 1
  for (u32 length = room; length < count; length *= 2) {
    const Key* const runs = lists + written;
    written = capacity - written;
    for_each_tile([&](u32 first, u32 size) {
      // Two warps find where a tile starts and ends in its runs, for this tile and the block's next ones.
      const u32 turn = first / room / crew.size % (warps / 2), warp = threadIdx.x / 32;
      if (const u32 ahead = first + warp / 2 * crew.size * room; turn == 0 && ahead < count) {
        const RunPair pair = RunPair::around(ahead, length, count);
        const u32 share = share_of_first_run(runs, pair, min(ahead + warp % 2 * room, count) - pair.start);
        if (threadIdx.x % 32 == 0) shares[warp] = share;
      }
      __syncthreads();
      const RunPair pair = RunPair::around(first, length, count);
      const u32 before = first - pair.start, skipped = shares[2 * turn], middle = shares[2 * turn + 1] - skipped;
      load(size, [&](u32 i) {
        return runs[i < middle ? pair.start + skipped + i : pair.middle + (before - skipped) + (i - middle)];
      });
      if (middle > 0) merge_in_block<each>(tile, size, room / 2, [&](u32) { return RunPair{0, middle, size}; });
    });
  }
  return lists + written;
}
