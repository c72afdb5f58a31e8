#include "cuda/tuner.hpp"

#include <algorithm>
#include <cstdlib>
#include <limits>
#include <set>

#include "base/error.hpp"
#include "base/hash.hpp"

namespace anybatch::cuda {
namespace {

/// Each variant timed is one more to compile, so only those that the estimate gives a chance are.
constexpr std::size_t most_contenders = 5;
constexpr double widest_margin = 1.7;
/// A kernel with less work than this takes the time of a launch however it is cut.
constexpr int64_t fewest_multiply_adds = 2'000'000;
constexpr int64_t batch_when_untuned = 16;

/// One choice to make.
struct Contest {
  std::size_t kernel;
  int64_t batch;
  std::string key;  ///< Under which the winner is stored; empty if the estimate decides.
  std::vector<std::size_t> contenders;
};

std::vector<std::size_t> by_estimate(const Recipe& recipe, int64_t batch, std::size_t count, double margin) {
  std::multimap<double, std::size_t> ranking;
  for (std::size_t i = 0; i < recipe.variants.size(); ++i) ranking.emplace(recipe.variants[i].cost(batch), i);
  std::vector<std::size_t> best;
  for (const auto& [cost, i] : ranking) {
    if (best.size() < count && cost <= ranking.begin()->first * margin) best.push_back(i);
  }
  return best;
}

/// Where sizes vary they stay out of the key, so that a new one costs no tuning.
std::string tuning_key(const Recipe& recipe, const Kernel& kernel, int64_t batch, bool sizes_vary,
                       const Resources& resources) {
  std::uint64_t hash = hash_of(resources.device.name());
  for (const Variant& variant : recipe.variants) hash = hash_of(variant.source, hash);
  return fmt::format("{:016x}-{}-{}.tuning", hash, sizes_vary ? 0 : multiply_adds(kernel), batch);
}

class Tuner {
 public:
  Tuner(Program& program, const std::vector<Recipe>& recipes, Resources& resources)
      : program_(program), recipes_(recipes), resources_(resources) {}

  void run(bool sizes_vary, const Listener& listener) {
    std::set<int64_t, std::greater<>> batches;  // The largest first, so that the lane's memory is allocated once.
    for (const int64_t batch : resources_.settings.tune_batches) batches.insert(std::min(batch, program_.largest_part));
    if (batches.empty()) batches.insert(batch_when_untuned);

    std::vector<Contest> contests;
    std::vector<const Variant*> needed;
    for (const int64_t batch : batches) {
      for (std::size_t kernel = 0; kernel < recipes_.size(); ++kernel) {
        contests.push_back(contest_for(kernel, batch, sizes_vary));
        for (const std::size_t i : contests.back().contenders) needed.push_back(&recipes_[kernel].variants[i]);
      }
    }
    resources_.compile(needed, listener);

    const bool times_any =
        std::ranges::any_of(contests, [](const Contest& contest) { return contest.contenders.size() > 1; });
    for (int64_t done = 0; const Contest& contest : contests) {
      const Variant& winner = recipes_[contest.kernel].variants[winner_of(contest)];
      program_.steps[contest.kernel].choices.push_back({contest.batch, winner, resources_.function_of(winner, true)});
      if (times_any) listener.progress("tuning kernels", ++done, std::ssize(contests));
    }
  }

 private:
  std::optional<std::size_t> stored_winner(const Contest& contest) const {
    const std::optional<std::string> stored = resources_.store.find(contest.key);
    if (!stored) return std::nullopt;
    resources_.store.keep(contest.key);
    return std::strtoul(stored->c_str(), nullptr, 10) % recipes_[contest.kernel].variants.size();
  }

  Contest contest_for(std::size_t kernel, int64_t batch, bool sizes_vary) const {
    const Recipe& recipe = recipes_[kernel];
    const Kernel& work = program_.plan.kernels[kernel];
    if (const auto forced = resources_.switches.variant) return {kernel, batch, {}, {*forced % recipe.variants.size()}};
    if (resources_.settings.tune_batches.empty() || multiply_adds(work) * batch < fewest_multiply_adds) {
      return {kernel, batch, {}, by_estimate(recipe, batch, 1, 1)};
    }
    Contest contest{kernel, batch, tuning_key(recipe, work, batch, sizes_vary, resources_)};
    if (const auto winner = stored_winner(contest)) return {kernel, batch, {}, {*winner}};
    contest.contenders = resources_.switches.debug ? by_estimate(recipe, batch, recipe.variants.size(), 100)
                                                   : by_estimate(recipe, batch, most_contenders, widest_margin);
    return contest;
  }

  std::size_t winner_of(const Contest& contest) {
    if (contest.key.empty() || contest.contenders.size() == 1) return contest.contenders.front();
    if (const auto winner = stored_winner(contest)) return *winner;  // An equal layer came before.
    const Layout layout(program_.plan, contest.batch);
    const std::shared_ptr<Lane> lane = resources_.lanes.borrow();
    lane->reserve(layout.bytes, 0);
    const Launcher launcher(program_, layout, *lane);
    std::pair best(std::numeric_limits<double>::infinity(), std::size_t{0});
    for (const std::size_t i : contest.contenders) {
      const Variant& variant = recipes_[contest.kernel].variants[i];
      const double seconds = launcher.time(contest.kernel, variant, resources_.function_of(variant, false));
      best = std::min(best, {seconds, i});
      if (!resources_.switches.debug) continue;
      fmt::print(stderr, "kernel {}\t{}\tbatch {}\t{}\testimate {:.0f}\t{:.2f} us\n", contest.kernel,
                 summary_of(program_.plan.kernels[contest.kernel]), contest.batch, variant.name,
                 variant.cost(contest.batch), seconds * 1e6);
    }
    resources_.store.put(contest.key, std::to_string(best.second));
    resources_.store.keep(contest.key);
    return best.second;
  }

  Program& program_;
  const std::vector<Recipe>& recipes_;
  Resources& resources_;
};

}  // namespace

void choose_variants(Program& program, const std::vector<Recipe>& recipes, bool sizes_vary, Resources& resources,
                     const Listener& listener) {
  Tuner(program, recipes, resources).run(sizes_vary, listener);
}

}  // namespace anybatch::cuda
