#include "cuda/generate/nest/division.hpp"

#include <algorithm>
#include <numeric>
#include <set>

namespace anybatch::cuda {
namespace {

constexpr int64_t most_lanes = 16;
constexpr int64_t most_lanes_of_long_reduction = 8;
constexpr int64_t warp = 32;
constexpr int64_t cache_line = 128;
constexpr int64_t sector = 32;

constexpr int64_t usual_threads = 256;
constexpr int64_t most_threads = 512;
constexpr int64_t huge_row_packs = 4096;
/// A free row counts as huge if it grows faster than one axis does, as a picture's pixels do.
constexpr int64_t huge_free_row_packs = int64_t{1} << 20;
/// A free row may well be short, so where there are this many rows each gets only a warp.
constexpr int64_t plenty_of_rows = 1024;
/// Teams along rows have small blocks, so that few rows still spread over many SMs.
constexpr int64_t fewest_threads = 128;
/// Enough threads in one sample to keep a GPU's memory busy.
constexpr int64_t plenty_of_threads = 1 << 17;
/// This many packs side by side fill a cache line.
constexpr int64_t adjacent_teams = cache_line / pack_bytes;

bool tends_to_reach(Size size, int64_t number) { return tends_to_exceed(size, number - 1); }

/// The largest power of two, from 1 to `most`, that `size` tends to hold `times` times.
int64_t power_of_two_in(Size size, int64_t times, int64_t most) {
  while (most > 1 && !tends_to_reach(size, most * times)) most /= 2;
  return most;
}

struct Traffic {
  const Affine* at;
  int64_t element_bytes;
  bool is_load;
};

/// The accesses that move data. A constant stays in cache whichever way it is read, but for a table of embeddings.
std::vector<Traffic> traffic_of(const LoopNest& nest, const Plan& plan) {
  std::vector<Traffic> all;
  for (const bool takes_constants : {false, true}) {
    for (const Step& step : nest.steps) {
      const auto* load = std::get_if<step::Load>(&step.action);
      if (load == nullptr) continue;
      if (takes_constants || plan.buffers[load->from.buffer].role != Buffer::Role::constant || !step.operands.empty())
        all.push_back({&load->from.at, static_cast<int64_t>(size_of(step.dtype)), true});
    }
    if (!all.empty()) break;
  }
  all.push_back({&nest.store.at, static_cast<int64_t>(size_of(nest.steps.back().dtype)), false});
  return all;
}

void choose_lanes(Division& division, const LoopNest& nest, const std::vector<Traffic>& traffic, bool is_long) {
  const int outer = nest.outer_loops();
  const auto depth = static_cast<int>(nest.loops.size());
  int64_t bytes = std::ranges::min(traffic, {}, &Traffic::element_bytes).element_bytes;
  // Each load of a warp along a long row is best contiguous. What is read once for the row, such as an index, has no
  // say.
  for (const Traffic& each : traffic) {
    if (division.along_rows && is_long && identical(each.at->strides.back(), 1))
      bytes = std::max(bytes, each.element_bytes);
  }
  int64_t wanted = std::min(pack_bytes / bytes, is_long ? most_lanes_of_long_reduction : most_lanes);
  for (int loop = (division.along_rows ? depth : outer) - 1; loop >= (division.along_rows ? outer : 0); --loop) {
    division.lanes[loop] = std::gcd(known_divisor(nest.loops[loop]), wanted);
    wanted /= division.lanes[loop];
    if (!identical(division.lanes[loop], nest.loops[loop])) break;
  }
  for (int loop = 0; loop < depth; ++loop) {
    (loop < outer ? division.outer_packs : division.inner_packs) *= nest.loops[loop] / division.lanes[loop];
  }
}

/// A team grows only while each member still has a few packs, whose loads are in flight together.
void choose_teams_along_rows(Division& division, const Traffic* transposed) {
  const Size packs = division.inner_packs;
  const bool is_huge = tends_to_reach(packs, packs.is_free() ? huge_free_row_packs : huge_row_packs);
  // Neighbouring rows in one warp share the sectors of a transposed access. That changes the order of the sum, so it is
  // not for a free number of rows, whose first must have the bits that it has alone.
  if (division.outer_packs.is_free()) transposed = nullptr;
  if (transposed != nullptr)
    division.spacing = power_of_two_in(division.outer_packs, 1, sector / transposed->element_bytes);
  const bool takes_a_warp = packs.is_free() && !is_huge && tends_to_reach(division.outer_packs, plenty_of_rows);
  const int64_t room = (is_huge || transposed != nullptr ? most_threads : usual_threads) / division.spacing;
  const int64_t within_a_warp = power_of_two_in(packs, 2, std::min(room, warp));
  division.members = takes_a_warp ? within_a_warp : std::max(within_a_warp, power_of_two_in(packs, 3, room));
  division.threads = std::max(division.members * division.spacing, fewest_threads);
}

void choose_teams_across_rows(Division& division, bool is_long) {
  constexpr int64_t packs_of_a_member = 4;
  constexpr int64_t enough_blocks = 16;
  division.threads = usual_threads;
  if (is_long) {
    // Where there are few columns, a block takes half a cache line of each row, and more rows at once.
    const bool are_few = !tends_to_reach(division.outer_packs, enough_blocks * adjacent_teams);
    const int64_t side_by_side = power_of_two_in(division.outer_packs, 1, adjacent_teams / (are_few ? 2 : 1));
    const int64_t room = (are_few ? most_threads : usual_threads) / side_by_side;
    division.members = power_of_two_in(division.inner_packs, are_few ? packs_of_a_member - 1 : packs_of_a_member, room);
    while (division.members > 1 && !division.outer_packs.is_free() &&
           division.outer_packs * division.members > plenty_of_threads)
      division.members /= 2;
    division.threads = std::max(division.members * side_by_side, usual_threads);
  }
  division.spacing = division.threads / division.members;
}

/// What one warp's accesses cost the L1 cache, which takes a cycle for each line that an instruction touches.
double cycles_of_a_warp(const std::vector<Digit>& digits, const Shape& lanes, const std::vector<Traffic>& traffic) {
  double cycles = 0;
  for (const auto& [at, bytes, is_load] : traffic) {
    std::set<int64_t> lines;
    std::set<int64_t> sectors;
    for (int64_t thread = 0; thread < warp; ++thread) {
      int64_t place = 0;
      for (int64_t rest = thread; const Digit& digit : digits) {
        const int64_t count = std::max<int64_t>(example_of(digit.count), 1);
        place += std::exchange(rest, rest / count) % count * digit.step * example_of(at->strides[digit.loop]) * bytes;
      }
      lines.insert(place / cache_line);
      sectors.insert(place / sector);
    }
    int64_t instructions = 1;
    for (std::size_t loop = 0; loop < lanes.size(); ++loop)
      instructions *= std::abs(example_of(at->strides[loop])) > element_count(lanes) ? lanes[loop] : 1;
    // A store goes on to L2 sector by sector, however little of each it fills.
    cycles += static_cast<double>(instructions * (std::ssize(lines) + (is_load ? 0 : std::ssize(sectors))));
  }
  return cycles;
}

/// The digits in their plain order, but that `near` come after only `width` values of the first. The last tile may
/// reach past the loop's end.
std::vector<Digit> tiled(const std::vector<Digit>& plain, int64_t width, const std::set<std::size_t>& near) {
  const Digit& first = plain.front();
  std::vector<Digit> digits{{first.loop, width, first.step}};
  for (const std::size_t i : near) digits.push_back(plain[i]);
  digits.push_back({first.loop, ceil_div(first.count, width), first.step * width});
  for (std::size_t i = 1; i < plain.size(); ++i) {
    if (!near.contains(i)) digits.push_back(plain[i]);
  }
  return digits;
}

/// Whether neighbours along a loop read some of the same elements, as in a pool whose windows overlap.
bool overlaps_along(int loop, const LoopNest& nest, const std::vector<Traffic>& traffic) {
  return std::ranges::any_of(traffic, [&](const Traffic& each) {
    const int64_t step = example_of(each.at->strides[loop]);
    return std::ranges::any_of(axis_range(nest.outer_loops(), static_cast<int>(nest.loops.size())), [&](int inner) {
      const int64_t tap = example_of(each.at->strides[inner]);
      return tap > 0 && step >= tap && step % tap == 0 && step / tap < example_of(nest.loops[inner]);
    });
  });
}

/// The order of the teams changes no bit, so it may follow the example of a free size.
std::vector<Digit> digits_of(const Division& division, const LoopNest& nest, const std::vector<Traffic>& traffic) {
  std::vector<Digit> plain;
  for (int loop = nest.outer_loops() - 1; loop >= 0; --loop) {
    const Size count = nest.loops[loop] / division.lanes[loop];
    if (!identical(count, 1)) plain.push_back({loop, count, division.lanes[loop]});
  }
  if (plain.size() < 2 || division.along_rows || division.members > 1) return plain;
  const int64_t widest = power_of_two_in(plain.front().count, 1, adjacent_teams);

  // A block takes few channels of many pixels, so that it finds in L1 what their windows share.
  std::set<std::size_t> overlapping;
  for (std::size_t i = 1; i < plain.size(); ++i) {
    if (overlaps_along(plain[i].loop, nest, traffic)) overlapping.insert(i);
  }
  if (!overlapping.empty() && 2 * widest >= adjacent_teams) return tiled(plain, widest, overlapping);

  // In a transpose, a warp takes a tile that is a few sectors long in both directions.
  std::vector<Digit> best = plain;
  double least = 0.7 * cycles_of_a_warp(plain, division.lanes, traffic);
  for (std::size_t i = 1; i < plain.size(); ++i) {
    for (int64_t width = widest; width >= 1; width /= 2) {
      std::vector<Digit> digits = tiled(plain, width, {i});
      if (const double cycles = cycles_of_a_warp(digits, division.lanes, traffic); cycles < least) {
        least = cycles;
        best = std::move(digits);
      }
    }
  }
  return best;
}

}  // namespace

Division divide(const LoopNest& nest, const Plan& plan) {
  const int outer = nest.outer_loops();
  const std::vector<Traffic> traffic = traffic_of(nest, plan);
  const auto runs_along_rows = [&](const Traffic& each) {
    return identical(each.at->strides.back(), 1) && !identical(each.at->strides[outer - 1], 1);
  };
  const auto runs_across_rows = [&](const Traffic& each) {
    const Size step = each.at->strides.back();
    return identical(each.at->strides[outer - 1], 1) && !identical(step, 0) && !identical(step, 1);
  };
  const bool is_long =
      tends_to_reach(element_count(Sizes(nest.loops.begin() + outer, nest.loops.end())), long_reduction);

  Division division{.lanes = Shape(nest.loops.size(), 1),
                    .along_rows = nest.inner_loops > 0 && std::ranges::any_of(traffic, runs_along_rows)};
  choose_lanes(division, nest, traffic, is_long);
  const auto transposed = std::ranges::find_if(traffic, runs_across_rows);
  if (division.along_rows) {
    choose_teams_along_rows(division, transposed != traffic.end() ? &*transposed : nullptr);
  } else {
    choose_teams_across_rows(division, is_long);
  }
  division.digits = digits_of(division, nest, traffic);
  const Size needed = std::exchange(division.outer_packs, 1);
  for (const Digit& digit : division.digits) division.outer_packs *= digit.count;
  division.overshoots = !identical(division.outer_packs, needed);
  return division;
}

}  // namespace anybatch::cuda
