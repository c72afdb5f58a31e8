// op::Nms, with a crew for each image. Each round finds the next best candidates, one for each thread, and then the
// warps in turn decide which of theirs survive. All members do that alike, and share out the comparisons of boxes
// beforehand. A block that is alone compares only with survivors, as it finds them. generate/ordered/nms.cpp prints the
// constants.
#pragma once

#include "scalar.cuh"
#include "shortlist.cuh"

using Key = u64;
using Best = Shortlist<Key, 1>;

/// A round's boxes take the place of its keys, once each thread has its own.
__shared__ union {
  Key keys[room];
  Pack<f32, 4> corners[threads];
} in_round;
constexpr bool has_labels = classes > 1 && !across_classes;
__shared__ u32 round_labels[has_labels ? threads : 1];

struct Box {
  f32 left, top, right, bottom;
  u32 label;
};

struct Nms {
  const f32 *boxes, *scores, *ceilings;
  i64* result;
  u32 count, limit, most_candidates, most_of_a_class;
  f32 least_score, most_overlap, area_margin, overlap_margin;

  // As std::min and std::max treat NaN, so that the CPU agrees.
  INLINE static f32 lesser(f32 a, f32 b) { return b < a ? b : a; }
  INLINE static f32 greater(f32 a, f32 b) { return a < b ? b : a; }

  INLINE Box box_at(u32 position) const {
    const f32* c = boxes + 4 * u64{boxes_each == 1 ? position / classes : position};
    return {lesser(c[0], c[2]), lesser(c[1], c[3]), greater(c[0], c[2]), greater(c[1], c[3]), position % classes};
  }

  INLINE bool suppresses(const Box& a, const Box& b) const {
    if (a.label != b.label) return false;
    const f32 width = lesser(a.right, b.right) - greater(a.left, b.left);
    const f32 height = lesser(a.bottom, b.bottom) - greater(a.top, b.top);
    if (!(width >= 0 && height >= 0)) return 0 > most_overlap;
    const auto area = [&](const Box& box) {
      return (box.right - box.left + area_margin) * (box.bottom - box.top + area_margin);
    };
    const f32 both = (width + overlap_margin) * (height + overlap_margin);
    const f32 either = area(a) + area(b) - both;
    return (both > 0 && either > 0 ? both / either : 0) > most_overlap;
  }

  /// The best candidates from `first` on. A box's ceiling bounds its scores, so boxes are read in that order until no
  /// further one can hold a better candidate. A ceiling of NaN comes first.
  INLINE Best next_candidates(Crew& crew, Key first, const u32* seen) const {
    Best candidates{in_round.keys, threads, first, key_of<true>(least_score, ~0U >> 1)};
    const auto key_at = [&](u32 position, u32 label) {
      const f32 score = scores[position];
      const bool is_out =
          score != score || int(label) == background || (caps_classes && seen[label] >= most_of_a_class);
      return key_of<true>(score, position) | (is_out ? no_key<Key>() : 0);
    };
    if constexpr (classes == 1) {
      candidates.offer(crew, count, [&](u32 box) { return key_at(box, 0); });
    } else {
      __shared__ Key box_keys[room];
      for (Key first_box = 0;;) {
        Best best_boxes{box_keys, threads, first_box, candidates.last};
        best_boxes.offer(crew, count, [&](u32 box) { return key_of<true>(ceilings[box], box * classes); });
        candidates.offer(crew, best_boxes.count * classes, [&](u32 i) {
          return key_at(static_cast<u32>(box_keys[i / classes]) + i % classes, i % classes);
        });
        if (best_boxes.count < threads || best_boxes.last > candidates.last) break;
        first_box = best_boxes.last + 1;
      }
    }
    return candidates;
  }

  /// Whether this lane's candidate is within its class's cap. Counts those of the whole warp.
  INLINE bool fits_cap(bool exists, u32 label, u32* seen) const {
    if constexpr (!caps_classes) return true;
    const u32 peers = __match_any_sync(~0U, exists ? label : ~0U);
    const u32 lane = threadIdx.x % 32, rank = seen[label] + __popc(peers & ((1U << lane) - 1));
    __syncwarp();
    if (exists && peers >> lane == 1) seen[label] = rank + 1;
    return rank < most_of_a_class;
  }

  /// Puts each thread's box where the others find it.
  INLINE static void show(const Box& box) {
    __syncthreads();
    in_round.corners[threadIdx.x] = {box.left, box.top, box.right, box.bottom};
    if (has_labels) round_labels[threadIdx.x] = box.label;
    __syncthreads();
  }

  /// Where labels do not matter, it has that of `mine`.
  INLINE static Box shown_by(u32 thread, const Box& mine) {
    const Pack<f32, 4> c = load_pack<4>(in_round.corners[thread].lane);
    return {c[0], c[1], c[2], c[3], has_labels ? round_labels[thread] : mine.label};
  }

  /// The lanes of a warp whose boxes are not plainly apart from this one. That is few, and takes no branch to find.
  INLINE static u32 neighbours(const Box& mine, u32 warp) {
    u32 found = 0;
#pragma unroll 8
    for (u32 lane = 0; lane < 32; ++lane) {
      const Box other = shown_by(32 * warp + lane, mine);
      const bool is_apart = (other.right < mine.left) | (mine.right < other.left) | (other.bottom < mine.top) |
                            (mine.bottom < other.top) | (other.label != mine.label);
      if (!is_apart) found |= 1U << lane;
    }
    return found;
  }

  /// The lanes `among` those of a warp whose boxes would suppress this one.
  INLINE u32 rivals(const Box& mine, u32 warp, u32 among) const {
    if (most_overlap >= 0 && __popc(among) > 4) among &= neighbours(mine, warp);
    u32 found = 0;
    for_each_bit(among, [&](int lane) {
      if (suppresses(shown_by(32 * warp + lane, mine), mine)) found |= 1U << lane;
    });
    return found;
  }

  /// Whether a box is still `alive` after this member's share of the `kept` ones, which are those that it wrote.
  INLINE bool outlives(const Crew& crew, u32 kept, const Box& mine, bool alive) const {
    const u32 share = (kept + crew.size - 1 - crew.rank) / crew.size;
    for (u32 done = 0; done < share; done += threads) {
      const u32 shown = min(share - done, u32{threads});
      show(box_at(threadIdx.x < shown ? static_cast<u32>(result[crew.rank + (done + threadIdx.x) * crew.size]) : 0));
      for (u32 i = 0; i < shown && alive; i += 32) alive = rivals(mine, i / 32, ~0U >> 32 - min(shown - i, 32U)) == 0;
    }
    return alive;
  }

  /// Fills the `matrix` with each thread's rivals in each warp up to its own, and lets a box stay `alive` only if it is
  /// for every member. Returns the warps in which this thread has rivals, as a mask.
  INLINE u32 compare_all(Crew& crew, u32* matrix, const Box& mine, bool& alive) const {
    const u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    for (u32 other = crew.rank; other <= warp; other += crew.size)
      matrix[other * threads + threadIdx.x] = rivals(mine, other, alive ? ~0U : 0);
    u32* const verdicts = matrix + warps * threads + warp * crew.size;
    u32 living = __ballot_sync(~0U, alive);
    if (lane == 0) verdicts[crew.rank] = living;
    crew.sync();
    for (u32 member = lane; member < crew.size; member += 32) living &= verdicts[member];
    u32 with_rivals = 0;
#pragma unroll
    for (u32 other = 0; other < warps; ++other)
      with_rivals |= u32{other <= warp && matrix[other * threads + threadIdx.x] != 0} << other;
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) living &= __shfl_xor_sync(~0U, living, distance);
    alive = living >> lane & 1;
    return with_rivals;
  }

  /// Each step settles at least one more lane, since its `rivals` are lower ones.
  INLINE static u32 survivors_in_warp(bool alive, u32 rivals) {
    for (u32 mask = 0;;) {
      const u32 next = __ballot_sync(~0U, alive && (rivals & mask) == 0);
      if (next == mask) return mask;
      mask = next;
    }
  }

  INLINE void run(Crew& crew) const {
    __shared__ u32 survivor_masks[warps];
    __shared__ u32 seen[caps_classes ? classes : 1];
    for (u32 label = threadIdx.x; caps_classes && label < classes; label += threads) seen[label] = 0;
    const u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32, lower_lanes = (1U << lane) - 1;

    u32 kept = 0;
    Key first = 0;
    for (u32 taken = 0; taken < most_candidates && kept < limit; taken += threads) {
      const Best candidates = next_candidates(crew, first, seen);
      const u32 contenders = min(candidates.count, most_candidates - taken);
      const bool exists = threadIdx.x < contenders;
      const u32 position = exists ? static_cast<u32>(candidates.keys[threadIdx.x]) : 0;
      const Box mine = box_at(position);
      bool alive = outlives(crew, kept, mine, exists);
      show(mine);
      u32* const matrix = crew.mail<u32>();
      const u32 with_rivals = crew.size > 1 ? compare_all(crew, matrix, mine, alive) : 0;
      const auto rivals_in = [&](u32 other, u32 among) {
        if (crew.size == 1) return rivals(mine, other, among);
        return with_rivals >> other & 1 ? matrix[other * threads + threadIdx.x] & among : 0;
      };
      const u32 nearest_rivals = alive ? rivals_in(warp, lower_lanes) : 0;

      u32 own_place = limit;
      for (u32 turn = 0; 32 * turn < contenders && kept < limit; ++turn) {
        if (warp == turn) {
          alive &= fits_cap(exists, mine.label, seen);
          const u32 mask = survivors_in_warp(alive, nearest_rivals);
          if (lane == 0) survivor_masks[turn] = mask;
        }
        __syncthreads();
        const u32 mask = survivor_masks[turn], place = kept + __popc(mask & lower_lanes);
        kept += __popc(mask);
        if (warp > turn && alive) alive = rivals_in(turn, mask) == 0;
        if (warp == turn && mask >> lane & 1) own_place = place;
      }
      if (own_place < limit && own_place % crew.size == crew.rank) result[own_place] = position;
      if (candidates.count < threads) break;
      first = candidates.last + 1;
    }
    for (u32 place = kept + crew.own_thread(); place < limit; place += crew.all_threads()) result[place] = -1;
  }
};
