#include "cuda/tune/shortlist.hpp"

#include <algorithm>
#include <limits>
#include <ranges>

namespace anybatch::cuda {
namespace {

struct Estimates {
  std::size_t first;
  const Candidates* candidates;
  std::multimap<double, std::size_t> ranking;

  std::size_t end() const { return first + candidates->kernels; }
  double least() const { return ranking.begin()->first; }
};

}  // namespace

Shortlists shortlists(const std::vector<std::vector<Candidates>>& by_kernel, int64_t batch) {
  std::vector<Estimates> all;
  for (std::size_t first = 0; first < by_kernel.size(); ++first) {
    for (const Candidates& candidates : by_kernel[first]) {
      auto& ranking = all.emplace_back(Estimates{first, &candidates, {}}).ranking;
      for (std::size_t i = 0; i < candidates.variants.size(); ++i)
        ranking.emplace(candidates.variants[i].cost(batch), i);
    }
  }

  // The lowest estimate for all the kernels before number i, and for all those from i on.
  std::vector<double> before(by_kernel.size() + 1, std::numeric_limits<double>::infinity());
  std::vector<double> from = before;
  before.front() = from.back() = 0;
  for (const Estimates& each : all)
    before[each.end()] = std::min(before[each.end()], before[each.first] + each.least());
  for (const Estimates& each : std::views::reverse(all))
    from[each.first] = std::min(from[each.first], each.least() + from[each.end()]);

  Shortlists lists;
  for (const Estimates& each : all) {
    const double detour = before[each.first] + each.least() + from[each.end()] - from.front();
    const auto [places, margin] = each.candidates->doubt;
    std::vector<std::size_t>& list = lists[each.candidates];
    for (const auto& [cost, i] : each.ranking) {
      const bool is_last_resort = list.empty() && each.candidates->kernels == 1;
      if (is_last_resort || (list.size() < places && cost + detour <= margin * each.least())) list.push_back(i);
    }
  }
  return lists;
}

}  // namespace anybatch::cuda
