// op::Scan of one row.
#pragma once

#include "crew.cuh"
#include "team.cuh"

/// By one thread.
template <class T, class Join>
INLINE void scan(const T* row, T* result, Offset count, Join join) {
  auto total = widen(row[0]);
  result[0] = row[0];
  for (Offset i = 1; i < count; ++i) {
    total = join(total, widen(row[i]));
    result[i] = narrow<T>(total);
  }
}

/// Joins the lanes' values into `total`, and returns that of the lower lanes alone.
template <class Number, class Join>
INLINE Number scan_in_warp(Number& total, Number identity, Join join) {
  Number before = identity;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const Number other = from_partner(total, distance);
    if (threadIdx.x & distance) before = join(other, before);
    total = join(total, other);
  }
  return before;
}

/// By a crew, whose members take a tile each at a time. A tile is joined as a tree, and the tiles' totals from left to
/// right, so the order depends on nothing but an element's position. `lanes` divides `count`.
template <int lanes, class T, class Number, class Join>
INLINE void scan_in_tiles(Crew& crew, const T* row, T* result, Offset count, Number identity, Join join) {
  __shared__ Number warp_totals[warps];
  const u32 lane = threadIdx.x % 32;
  Number carried = identity;
  for (Offset done = 0; done < count; done += in_flight * crew.all_threads()) {
    const Offset first = done + in_flight * crew.own_thread();
    Number own[in_flight];
#pragma unroll
    for (int j = 0; j < in_flight; j += lanes) {
      const Pack<T, lanes> pack = load_pack<lanes>(row + first + j, first + j < count);
#pragma unroll
      for (int i = 0; i < lanes; ++i) own[j + i] = first + j < count ? widen(pack[i]) : identity;
    }
#pragma unroll
    for (int j = 1; j < in_flight; ++j) own[j] = join(own[j - 1], own[j]);
    Number total = own[in_flight - 1];
    const Number in_warp = scan_in_warp(total, identity, join);
    if (lane == 0) warp_totals[threadIdx.x / 32] = total;
    __syncthreads();
    total = lane < warps ? warp_totals[lane] : identity;
    const Number earlier_warps = __shfl_sync(~0U, +scan_in_warp(total, identity, join), threadIdx.x / 32);
    const Number in_tile = join(earlier_warps, in_warp);

    Number* const totals = crew.mail<Number>();
    if (crew.size > 1 && threadIdx.x == 0) totals[crew.rank] = total;
    crew.sync();
    Number before = identity;
#pragma unroll 8
    for (u32 member = 0; member < crew.size; ++member) {
      if (member == crew.rank) before = join(carried, in_tile);
      carried = join(carried, crew.size > 1 ? totals[member] : total);
    }
#pragma unroll
    for (int j = 0; j < in_flight; j += lanes) {
      Pack<T, lanes> pack;
#pragma unroll
      for (int i = 0; i < lanes; ++i) pack[i] = narrow<T>(join(before, own[j + i]));
      if (first + j < count) store_pack(result + first + j, pack);
    }
  }
}
