#include "calibration/sensitivity.hpp"

#include <algorithm>
#include <numeric>

namespace anybatch::engine {
namespace {

/// Groups that together use no more of the allowed error will not be raised, so they need no closer look.
constexpr double negligible = 0.4;

struct Group {
  std::size_t first = 0;
  std::size_t last = 0;
  double error = 0;

  std::size_t size() const { return last - first; }
};

/// Each layer of a group is blamed alike.
std::vector<Suspect> ranked(std::span<const Group> groups, std::span<const double> costs) {
  std::vector<Suspect> suspects(costs.size());
  for (const Group& group : groups) {
    for (std::size_t i = group.first; i < group.last; ++i)
      suspects[i] = {i, group.error / static_cast<double>(group.size())};
  }
  std::ranges::stable_sort(suspects, std::greater(),
                           [&](const Suspect& each) { return each.harm / costs[each.layer]; });
  return suspects;
}

/// The harm for each unit of cost at which layers would now be raised.
double threshold(std::span<const Suspect> suspects, std::span<const double> costs, double allowed) {
  auto last_raised = suspects.end() - 1;
  for (; last_raised != suspects.begin() && allowed >= last_raised->harm; --last_raised) allowed -= last_raised->harm;
  return last_raised->harm / costs[last_raised->layer];
}

}  // namespace

std::vector<Suspect> rank_suspects(std::span<const double> costs, double excess, const GroupTrial& trial) {
  int trials = 0;
  const auto tried = [&](std::size_t first, std::size_t last) {
    ++trials;
    return Group{first, last, std::max(trial(first, last), 0.0)};
  };
  std::vector groups{tried(0, costs.size())};
  const double allowed = groups.front().error / excess;
  while (trials + 2 <= most_group_trials) {
    double unexplained = 0;
    for (const Group& group : groups) unexplained += group.size() > 1 ? group.error : 0;
    if (unexplained <= negligible * allowed) break;

    // Knowing a group better can save at most its error, or what raising all of it is worth.
    const double price = threshold(ranked(groups, costs), costs, allowed);
    Group& whole = *std::ranges::max_element(groups, {}, [&](const Group& group) {
      const std::span own = costs.subspan(group.first, group.size());
      return own.size() > 1 ? std::min(group.error, price * std::accumulate(own.begin(), own.end(), 0.0)) : -1;
    });
    if (whole.size() == 1) break;
    const Group front = tried(whole.first, std::midpoint(whole.first, whole.last));
    // A small difference would be mostly noise, and a ruinous layer hides a second one.
    whole = front.error < whole.error / 2 ? Group{front.last, whole.last, whole.error - front.error}
                                          : tried(front.last, whole.last);
    groups.push_back(front);
  }
  return ranked(groups, costs);
}

}  // namespace anybatch::engine
