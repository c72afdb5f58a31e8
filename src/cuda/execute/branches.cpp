#include "cuda/execute/branches.hpp"

#include <algorithm>
#include <bitset>

#include "plan/sorting.hpp"

namespace anybatch::cuda {
namespace {

/// Finding the ancestors takes time in the square of this.
constexpr std::size_t most_kernels = 2048;
/// A kernel waits for all that are further back than this, so that their memory becomes free.
constexpr std::size_t longest_overlap = 64;
/// A fork and its join cost more than a step along a row, so the longest path must leave out this share of the kernels.
constexpr double least_gain = 0.15;

using Set = std::bitset<most_kernels>;

/// The transitive reduction of what each of a series `needs`. Those sets then hold all its ancestors.
Waits reduced(std::vector<Set>& needs) {
  Waits waits(needs.size());
  for (std::size_t i = 0; i < needs.size(); ++i) {
    Set implied;
    for (std::size_t earlier = i; earlier-- > 0;) {
      if (!needs[i][earlier] || implied[earlier]) continue;
      waits[i].push_back(earlier);
      implied |= needs[earlier];
    }
    needs[i] |= implied;
  }
  return waits;
}

}  // namespace

Waits in_a_row(std::size_t count) {
  Waits waits(count);
  for (std::size_t i = 1; i < count; ++i) waits[i] = {i - 1};
  return waits;
}

std::optional<Branches> Branches::of(const Plan& plan) {
  const std::size_t count = plan.kernels.size();
  if (count == 0 || count >= most_kernels) return std::nullopt;
  std::vector<Set> needs(count);
  std::vector<Set> writers(plan.buffers.size());
  Set far_back;
  Set with_crews;  // They take turns in the workspace's memory for crews.
  for (std::size_t i = 0; i < count; ++i) {
    if (i >= longest_overlap) far_back.set(i - longest_overlap);
    needs[i] = far_back;
    for (const int buffer : buffers_read(plan.kernels[i])) needs[i] |= writers[buffer];
    if (may_have_crews(plan.kernels[i])) {
      needs[i] |= with_crews;
      with_crews.set(i);
    }
    writers[buffer_written(plan.kernels[i])].set(i);
  }

  Branches branches;
  branches.waits_ = reduced(needs);
  branches.last_beside_.resize(count);
  std::vector<double> depths(count, 1);
  for (std::size_t i = 0; i < count; ++i) {
    for (const std::size_t earlier : branches.waits_[i]) depths[i] = std::max(depths[i], depths[earlier] + 1);
    for (std::size_t earlier = i - std::min(i, longest_overlap); earlier <= i; ++earlier) {
      if (!needs[i][earlier]) branches.last_beside_[earlier] = i;
    }
  }
  if (std::ranges::max(depths) > (1 - least_gain) * static_cast<double>(count)) return std::nullopt;
  return branches;
}

Waits Branches::waits_of(const std::vector<std::size_t>& firsts) const {
  const auto launch_of = [&](std::size_t kernel) {
    return std::ranges::upper_bound(firsts, kernel) - firsts.begin() - 1;
  };
  std::vector<Set> needs(firsts.size());
  for (std::size_t kernel = 0; kernel < waits_.size(); ++kernel) {
    for (const std::size_t earlier : waits_[kernel]) needs[launch_of(kernel)].set(launch_of(earlier));
  }
  if (firsts.back() == waits_.size()) needs.back().set();
  return reduced(needs);
}

}  // namespace anybatch::cuda
