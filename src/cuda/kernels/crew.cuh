// The blocks that work on one list together. generate/ordered/crew.cpp prints the constants, and invites as many blocks
// as the batch leaves SMs for: at a large batch, one.
//
// They wait for each other, which is only safe if all are running, and other work on the GPU may keep some from
// starting. So a crew is those that come in time, and no result may depend on how many those are.
#pragma once

#include "base.cuh"

constexpr int warps = threads / 32;

/// All 0 between launches.
struct alignas(meeting_bytes) Meeting {
  u32 roll;  ///< How many blocks have come. If the crew stopped waiting, the upper half has how many had by then.
  u32 arrivals;
  u32 departures;
};

struct Crew {
  u32 rank = 0, size = 1;
  u32 barriers = 0;
  Meeting* meeting = nullptr;
  char* mailboxes = nullptr;

  /// Calls work(crew) in each block that joins. The invited have the places from `first_place` on in the workspace's
  /// `memory`. If fewer than `fewest` come, one works alone.
  template <class Work>
  INLINE static void gather(u64 memory, u32 first_place, u32 invited, u32 fewest, Work work) {
    Crew crew;
    if (invited > 1) {
      crew.meeting = global<Meeting>(memory) + first_place;
      crew.mailboxes = global<char>(memory) + sm_count * meeting_bytes + first_place * 2 * mailbox_bytes;
      crew.enrol(invited);
      if (crew.size < fewest) crew.size = 1;
    }
    if (crew.rank < crew.size) work(crew);
    if (invited == 1 || threadIdx.x != 0) return;
    __threadfence();
    if (atomicAdd(&crew.meeting->departures, 1U) == invited - 1) *crew.meeting = {};
  }

  INLINE u32 own_thread() const { return rank * threads + threadIdx.x; }
  INLINE u32 all_threads() const { return size * threads; }

  /// `mailbox_bytes` for each member. What is written there before a `sync` can be read until the next one.
  template <class T>
  INLINE T* mail() const {
    return reinterpret_cast<T*>(mailboxes + barriers % 2 * size * mailbox_bytes);
  }

  /// A barrier for all threads of all members, after which they see each other's writes.
  INLINE void sync() {
    __syncthreads();
    if (size == 1) return;
    ++barriers;
    if (threadIdx.x == 0) {
      __threadfence();
      atomicAdd(&meeting->arrivals, 1U);
      const i64 start = clock64();
      while (latest(meeting->arrivals) < barriers * size) {
#ifdef BOUNDED_WAITS
        if (clock64() - start > 2000000000) __trap();
#endif
      }
      __threadfence();
    }
    __syncthreads();
  }

 private:
  INLINE static u32 latest(const volatile u32& word) { return word; }

  INLINE void enrol(u32 invited) {
    constexpr i64 patience = 1 << 18;  // In cycles.
    __shared__ u32 own_rank, members;
    if (threadIdx.x == 0) {
      const i64 start = clock64();
      u32 roll = atomicAdd(&meeting->roll, 1U);
      own_rank = roll++ & 0xFFFF;
      for (; roll < invited; roll = latest(meeting->roll)) {
        if (clock64() - start > patience) atomicCAS(&meeting->roll, roll, roll << 16 | roll);
      }
      members = roll == invited ? invited : roll >> 16;
    }
    __syncthreads();
    rank = own_rank;
    size = members;
  }
};
