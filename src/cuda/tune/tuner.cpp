#include "cuda/tune/tuner.hpp"

#include <algorithm>
#include <bit>
#include <limits>
#include <numeric>
#include <ranges>
#include <set>
#include <sstream>

#include "base/error.hpp"
#include "base/hash.hpp"
#include "cuda/execute/launcher.hpp"
#include "cuda/tune/shortlist.hpp"

namespace anybatch::cuda {
namespace {

/// A kernel with less work than this is bound by launch latency whatever its tile, so it is not tuned.
constexpr int64_t fewest_multiply_adds = 2'000'000;
constexpr int64_t batch_when_untuned = 16;
/// The example of a plan with free sizes may be much smaller than what follows. Batches are then enlarged, as if each
/// sample had at least this many rows.
constexpr int64_t fewest_free_rows = 64;
/// How much wider the margin is for a variant that costs nothing more to compile.
constexpr double slack_when_compiled = 1.25;

/// The choice of one variant from a set of candidates.
struct Contest {
  std::size_t kernel;
  const Candidates* candidates;
  int64_t batch;
  std::vector<std::size_t> contenders;  ///< In the end, the winner alone.
  std::string key;                      ///< Under which the result is stored; empty if nothing is left to time.
  double seconds = 0;                   ///< The winner's, if it was timed.
};

class Tuner {
 public:
  Tuner(const SizedPlan& example, const std::vector<std::vector<Candidates>>& by_kernel, bool sizes_vary,
        Resources& resources)
      : example_(example), by_kernel_(by_kernel), sizes_vary_(sizes_vary), resources_(resources) {
    for (const Candidates& candidates : std::views::join(by_kernel)) {
      std::uint64_t& hash = fingerprints_[&candidates] = hash_of(resources.device.name());
      for (const Variant& variant : candidates.variants) hash = hash_of(variant.source, hash);
    }
  }

  std::map<int64_t, TunedPlan::Schedule> run(const Listener& listener) {
    // The largest first, so that the workspace's memory is allocated once.
    std::map<int64_t, std::vector<Contest>, std::greater<>> by_batch;
    for (const int64_t batch : resources_.settings.tune_batches) by_batch[batch_to_time(batch)];
    if (by_batch.empty()) by_batch[batch_when_untuned];

    for (const int64_t batch : std::views::keys(by_batch)) draw_up_shortlists(batch);

    std::vector<const Variant*> needed;
    int64_t to_time = 0;
    for (auto& [batch, contests] : by_batch) {
      contests = contests_at(batch);
      const auto untimed = std::ranges::count_if(contests, [](const Contest& contest) { return !contest.key.empty(); });
      if (untimed == 0) contests = fastest_series(contests);  // So that loading compiles only the winners.
      to_time += untimed;
      for (const Contest& contest : contests) {
        for (const std::size_t i : contest.contenders) needed.push_back(&contest.candidates->variants[i]);
      }
    }
    resources_.compile(needed, listener);
    if (to_time > 0) cold_ = cold_weights();

    std::map<int64_t, TunedPlan::Schedule> schedules;
    for (int64_t done = 0; auto& [batch, contests] : by_batch) {
      for (Contest& contest : contests) {
        if (contest.key.empty()) continue;
        if (!recall(contest)) hold(contest);  // An identical layer may just have been timed.
        listener.progress("tuning kernels", ++done, to_time);
      }
      TunedPlan::Schedule& schedule = schedules[batch];
      for (const Contest& each : fastest_series(contests))
        schedule.push_back(choice_of(each, each.contenders.front(), true));
    }
    return schedules;
  }

 private:
  const Plan& plan() const { return example_.tuned.plan; }
  Layout layout_of(int64_t batch) const { return Layout({{&example_, nullptr, 0, batch}}); }

  /// With warm weights a shallow ring of stages times as well as a deep one, and is much slower in the model.
  std::optional<ColdWeights> cold_weights() const {
    const int64_t l2 = resources_.device.l2_bytes();
    const std::vector<int64_t>& sizes = example_.tuned.weight_sizes;
    // Activations take their share of L2, and the memory for timing must be little beside the workspace's.
    if (2 * std::reduce(sizes.begin(), sizes.end()) < l2 || example_.tuned.room < 16 * l2) return std::nullopt;
    return ColdWeights{DeviceMemory(resources_.device, l2), DeviceMemory(resources_.device, 2 * l2)};
  }

  int64_t batch_to_time(int64_t batch) const {
    int64_t free_rows = 0;
    for (const Kernel& kernel : plan().kernels) {
      const auto* conv = std::get_if<kernel::Conv>(&kernel.work);
      if (conv != nullptr && conv->epilogue.loops[0].is_free())
        free_rows = std::max(free_rows, example_of(conv->epilogue.loops[0]));
    }
    for (; batch > 1 && free_rows > 0 && free_rows < fewest_free_rows; free_rows *= 2) batch *= 2;
    const int64_t fitting = example_.tuned.room / 2 / std::max<int64_t>(layout_of(1).bytes, 1);
    return std::max<int64_t>(std::min({batch, fitting, most_narrow_elements / example_.largest_count}), 1);
  }

  int64_t work_of(std::size_t first, const Candidates& candidates) const {
    int64_t work = 0;
    for (const Size each : std::span(example_.tuned.multiply_adds).subspan(first, candidates.kernels))
      work += example_of(each);
    return work;
  }

  bool is_tuned(std::size_t first, const Candidates& candidates, int64_t batch) const {
    return !resources_.settings.tune_batches.empty() &&
           (candidates.suits_little_work || work_of(first, candidates) * batch >= fewest_multiply_adds);
  }

  void draw_up_shortlists(int64_t batch) {
    const auto& lists = shortlists_[batch] = shortlists(by_kernel_, batch);
    for (std::size_t kernel = 0; kernel < by_kernel_.size(); ++kernel) {
      for (const Candidates& candidates : by_kernel_[kernel]) {
        if (is_tuned(kernel, candidates, batch))
          ever_listed_[fingerprints_.at(&candidates)].insert(lists.at(&candidates).begin(),
                                                             lists.at(&candidates).end());
      }
    }
  }

  /// Free sizes count only by the power of two of the work. Where each size has its own plan they are left out, so
  /// that a new one needs no tuning.
  std::string key_of(const Contest& contest) const {
    const std::uint64_t work = sizes_vary_ ? 0 : work_of(contest.kernel, *contest.candidates);
    return fmt::format("{:016x}-{}-{}{}", fingerprints_.at(contest.candidates), std::bit_width(work), contest.batch,
                       timing_suffix);
  }

  /// Variant number `n`, counting through all the candidates that start at a kernel.
  Contest forced(std::size_t kernel, int64_t batch, std::size_t n) const {
    for (std::size_t i = 0;; ++i) {
      const Candidates& candidates = by_kernel_[kernel][i % by_kernel_[kernel].size()];
      if (n < candidates.variants.size()) return {kernel, &candidates, batch, {n}};
      n -= candidates.variants.size();
    }
  }

  /// In the order of their first kernels.
  std::vector<Contest> contests_at(int64_t batch) const {
    std::vector<Contest> contests;
    std::size_t end_of_joints = 0;
    for (std::size_t kernel = 0; kernel < by_kernel_.size(); ++kernel) {
      if (const auto n = resources_.switches.variant) {
        contests.push_back(forced(kernel, batch, *n));
        continue;
      }
      for (const Candidates& candidates : std::views::reverse(by_kernel_[kernel])) {
        std::vector<std::size_t> contenders = contenders_of(kernel, candidates, batch);
        if (contenders.empty()) continue;
        if (candidates.kernels > 1) end_of_joints = std::max(end_of_joints, kernel + candidates.kernels);
        Contest& contest = contests.emplace_back(Contest{kernel, &candidates, batch, std::move(contenders)});
        // A kernel that a joint could replace must be timed for the comparison, even if it has one contender.
        if (contest.contenders.size() > 1 || kernel < end_of_joints) contest.key = key_of(contest);
        if (!contest.key.empty() && recall(contest)) contest.key.clear();
      }
    }
    return contests;
  }

  /// Empty for a joint that is not worth trying.
  std::vector<std::size_t> contenders_of(std::size_t kernel, const Candidates& candidates, int64_t batch) const {
    const std::vector<std::size_t>& listed = shortlists_.at(batch).at(&candidates);
    std::vector<std::size_t> contenders;
    if (!is_tuned(kernel, candidates, batch)) {
      if (candidates.kernels == 1) contenders.push_back(listed.front());
    } else if (resources_.switches.debug) {
      for (std::size_t i = 0; i < candidates.variants.size(); ++i) contenders.push_back(i);
    } else if (!listed.empty()) {
      // A variant that is compiled anyway, for another batch or an identical layer, is cheap to time.
      const double limit =
          slack_when_compiled * candidates.doubt.margin * candidates.variants[listed.front()].cost(batch);
      std::ranges::copy_if(ever_listed_.at(fingerprints_.at(&candidates)), std::back_inserter(contenders),
                           [&](std::size_t i) { return candidates.variants[i].cost(batch) <= limit; });
    }
    return contenders;
  }

  TunedPlan::Choice choice_of(const Contest& contest, std::size_t number, bool for_good) const {
    const Variant& variant = contest.candidates->variants[number];
    return {contest.kernel, contest.candidates->kernels, variant, resources_.function_of(variant, for_good)};
  }

  /// Settles a contest by its stored result, if there is a valid one. It may come from an untrusted engine file.
  bool recall(Contest& contest) const {
    const std::optional<std::string> stored = resources_.store.find(contest.key);
    if (!stored) return false;
    std::size_t winner = 0;
    int64_t nanoseconds = 0;
    const bool is_read = static_cast<bool>(std::istringstream(*stored) >> winner >> nanoseconds);
    if (!is_read || winner >= contest.candidates->variants.size() || nanoseconds < 0) return false;
    contest.contenders = {winner};
    contest.seconds = 1e-9 * static_cast<double>(nanoseconds);
    resources_.store.keep(contest.key);
    return true;
  }

  void hold(Contest& contest) const {
    const Layout layout = layout_of(contest.batch);
    const std::shared_ptr<Workspace> workspace = resources_.workspaces.borrow();
    workspace->reserve(layout.bytes, 0);
    const Launcher launcher(layout, *workspace, true);
    std::pair best(std::numeric_limits<double>::infinity(), std::size_t{0});
    for (const std::size_t i : contest.contenders) {
      const TunedPlan::Choice choice = choice_of(contest, i, false);
      const double seconds = launcher.time(choice, cold_ ? &*cold_ : nullptr);
      best = std::min(best, {seconds, i});
      if (!resources_.switches.debug) continue;
      fmt::print(stderr, "kernel {}+{}\t{}\tbatch {}\t{}\testimate {:.0f}\t{:.2f} us\n", contest.kernel,
                 choice.kernels - 1, summary_of(plan().kernels[contest.kernel]), contest.batch, choice.variant.name,
                 choice.variant.cost(contest.batch), seconds * 1e6);
    }
    resources_.store.put(contest.key, fmt::format("{} {:.0f}", best.second, 1e9 * best.first));
    recall(contest);
  }

  std::vector<Contest> fastest_series(const std::vector<Contest>& contests) const {
    // For each kernel: the least time from it to the plan's end, and the first contest of that series.
    std::vector<std::pair<double, const Contest*>> rest(by_kernel_.size() + 1);
    for (const Contest& contest : std::views::reverse(contests)) {
      const double seconds = contest.seconds + rest[contest.kernel + contest.candidates->kernels].first;
      auto& best = rest[contest.kernel];
      if (best.second == nullptr || seconds < best.first) best = {seconds, &contest};
    }
    std::vector<Contest> series;
    for (const Contest* next = rest.front().second; next != nullptr;
         next = rest[next->kernel + next->candidates->kernels].second)
      series.push_back(*next);
    return series;
  }

  const SizedPlan& example_;
  const std::vector<std::vector<Candidates>>& by_kernel_;
  bool sizes_vary_;
  Resources& resources_;
  std::optional<ColdWeights> cold_;
  std::map<const Candidates*, std::uint64_t> fingerprints_;     ///< Equal for equal layers on one kind of GPU.
  std::map<int64_t, Shortlists> shortlists_;                    ///< By batch.
  std::map<std::uint64_t, std::set<std::size_t>> ever_listed_;  ///< By fingerprint.
};

}  // namespace

std::map<int64_t, TunedPlan::Schedule> choose_variants(const SizedPlan& example,
                                                       const std::vector<std::vector<Candidates>>& by_kernel,
                                                       bool sizes_vary, Resources& resources,
                                                       const Listener& listener) {
  return Tuner(example, by_kernel, sizes_vary, resources).run(listener);
}

}  // namespace anybatch::cuda
