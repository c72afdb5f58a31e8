// op::Scatter. The updates of one element are applied in their order by one thread, so there is one possible result.
#pragma once

#include "scalar.cuh"
#include "sort.cuh"

template <class T>
struct Scatter {
  const T* data;
  const i64* indices;
  const T* updates;
  T* result;
  Offset rows, width, count;

  /// For few updates. A warp owns the elements [first, last) of the result, and each of its threads every 32nd. It
  /// looks through the indices 32 at a time for those that reach its elements.
  template <class Join>
  INLINE void by_searching(Offset first, Offset last, Join join) const {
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

  /// For any number. The crew sorts them by their rows, in `scratch` for two lists of keys. Then a thread takes `lanes`
  /// columns through a row's updates, or only through the last if that `replaces` the others.
  template <int lanes, bool replaces, class Join>
  INLINE void by_sorting(Crew& crew, u64* scratch, Join join) const {
    copy_data<lanes>(crew);
    const u64* const keys =
        sort(crew, count, scratch, count, [&](u32 i) { return key_of<false>(static_cast<u32>(indices[i]), i); });
    for (Offset task = crew.own_thread(); task < count * (width / lanes); task += crew.all_threads()) {
      Offset next = task;
      const Offset column = lanes * take_counter(next, width / lanes), neighbour = replaces ? next + 1 : next - 1;
      const u64 row = keys[next] >> 32;
      // Only a kernel that is being timed, on stale memory, meets a row that is out of range.
      if (row >= rows || (within(neighbour, count) && keys[neighbour] >> 32 == row)) continue;
      if constexpr (replaces) {
        store_pack(result + row * width + column, update_of<lanes>(keys[next], column));
      } else {
        combine<lanes>(keys, next, column, join);
      }
    }
  }

 private:
  template <int lanes>
  INLINE void copy_data(const Crew& crew) const {
    const Offset step = lanes * crew.all_threads(), end = rows * width;
    for (Offset start = lanes * crew.own_thread(); start < end; start += in_flight * step) {
      Pack<T, lanes> packs[in_flight];
#pragma unroll
      for (int j = 0; j < in_flight; ++j) packs[j] = load_pack<lanes>(data + start + j * step, start + j * step < end);
#pragma unroll
      for (int j = 0; j < in_flight; ++j) {
        if (start + j * step < end) store_pack(result + start + j * step, packs[j]);
      }
    }
  }

  template <int lanes>
  INLINE Pack<T, lanes> update_of(u64 key, Offset column, bool exists = true) const {
    return load_pack<lanes>(updates + static_cast<Offset>(static_cast<u32>(key)) * width + column, exists);
  }

  /// The updates from keys[next] on that have its row.
  template <int lanes, class Join>
  INLINE void combine(const u64* keys, Offset next, Offset column, Join join) const {
    const u64 row = keys[next] >> 32;
    Pack<T, lanes> total = load_pack<lanes>(data + row * width + column);
    for (int found = in_flight; found == in_flight; next += in_flight) {
      Pack<T, lanes> terms[in_flight];
      found = 0;
#pragma unroll
      for (int j = 0; j < in_flight; ++j) {
        const u64 key = keys[op::min(next + j, count - 1)];
        const bool belongs = next + j < count && key >> 32 == row;
        terms[j] = update_of<lanes>(key, column, belongs);
        found += belongs;
      }
#pragma unroll
      for (int j = 0; j < in_flight; ++j) {
#pragma unroll
        for (int lane = 0; lane < lanes && j < found; ++lane)
          total[lane] = narrow<T>(join(widen(total[lane]), widen(terms[j][lane])));
      }
    }
    store_pack(result + row * width + column, total);
  }
};
