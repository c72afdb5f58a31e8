#include "diagnostics/scoring/average_precision.hpp"

#include <algorithm>
#include <bitset>
#include <map>
#include <optional>
#include <random>

#include "base/system/threads.hpp"

namespace anybatch::scoring {
namespace {

constexpr int overlaps = 10;
constexpr int recalls = 101;
constexpr std::size_t most_of_a_category = 100;
constexpr int resamplings = 200;

/// What became of a found box at each least overlap.
struct Outcome {
  float score = 0;
  std::size_t image = 0;
  std::bitset<overlaps> hit;
  std::bitset<overlaps> in_crowd;
};

struct Category {
  std::vector<Outcome> outcomes;
  std::vector<std::size_t> images_of_truths;
};

/// The boxes of one category in one image.
struct Group {
  std::vector<TrueBox> truths;
  std::vector<FoundBox> found;
};

/// Each found box in turn takes the free true box that it overlaps most.
void match(const Group& group, std::size_t image, Category& category) {
  std::vector<std::bitset<overlaps>> taken(group.truths.size());
  std::vector<double> shared(group.truths.size());
  for (const FoundBox& found : group.found) {
    std::ranges::transform(group.truths, shared.begin(),
                           [&](const TrueBox& truth) { return overlap(found.box, truth.box, truth.is_crowd); });
    Outcome& outcome = category.outcomes.emplace_back(Outcome{found.score, image});
    for (int level = 0; level < overlaps; ++level) {
      const double least = 0.5 + level * ((0.95 - 0.5) / (overlaps - 1));
      std::optional<std::size_t> best;
      for (std::size_t i = 0; i < shared.size(); ++i) {
        if (!(shared[i] >= least)) continue;
        if (group.truths[i].is_crowd) {
          outcome.in_crowd.set(level);
        } else if (!taken[i][level] && (!best || shared[i] >= shared[*best])) {
          best = i;
        }
      }
      if (best) taken[*best][level] = outcome.hit[level] = true;
    }
  }
  for (const TrueBox& truth : group.truths) {
    if (!truth.is_crowd) category.images_of_truths.push_back(image);
  }
}

/// The mean, over the recalls, of the best precision at that recall or more. An image counts `copies[image]` times.
double area_under_curve(const Category& category, int level, std::span<const int> copies, double truths) {
  std::vector<std::pair<double, double>> curve;
  double hits = 0;
  double all = 0;
  for (const Outcome& outcome : category.outcomes) {
    const bool hit = outcome.hit[level];
    if (copies[outcome.image] == 0 || (!hit && outcome.in_crowd[level])) continue;
    all += copies[outcome.image];
    if (!hit) continue;
    hits += copies[outcome.image];
    curve.emplace_back(hits / truths, hits / all);
  }
  double sum = 0;
  double precision = 0;
  for (int recall = recalls - 1; recall >= 0; --recall) {
    for (; !curve.empty() && curve.back().first >= recall * 0.01; curve.pop_back())
      precision = std::max(precision, curve.back().second);
    sum += precision;
  }
  return sum / recalls;
}

/// AP and AP50; NaN if no true box is left.
std::array<double, 2> means(const std::map<std::int64_t, Category>& categories, std::span<const int> copies) {
  std::array<double, 2> sums{};
  double present = 0;
  for (const auto& [id, category] : categories) {
    double truths = 0;
    for (const std::size_t image : category.images_of_truths) truths += copies[image];
    if (truths == 0) continue;
    ++present;
    for (int level = 0; level < overlaps; ++level) {
      const double area = area_under_curve(category, level, copies, truths);
      sums[0] += area / overlaps;
      sums[1] += level == 0 ? area : 0;
    }
  }
  return {sums[0] / present, sums[1] / present};
}

Estimate with_interval(double value, std::span<const std::array<double, 2>> resampled, std::size_t which) {
  double count = 0;
  double sum = 0;
  double squares = 0;
  for (const auto& each : resampled) {
    if (std::isnan(each[which])) continue;
    ++count;
    sum += each[which];
    squares += each[which] * each[which];
  }
  const double reach = z_95 * std::sqrt(std::max(squares - sum * sum / count, 0.0) / (count - 1));
  return {value, std::fmax(value - reach, 0), std::fmin(value + reach, 1)};
}

}  // namespace

double overlap(const Rectangle& found, const Rectangle& truth, bool is_crowd) {
  double both = 1;
  for (const int axis : {0, 1}) {
    const double end = std::min(found[axis] + found[axis + 2], truth[axis] + truth[axis + 2]);
    both *= std::max(end - std::max(found[axis], truth[axis]), 0.0);
  }
  const double own = found[2] * found[3];
  return both > 0 ? both / (is_crowd ? own : own + truth[2] * truth[3] - both) : 0;
}

AveragePrecision average_precision(std::span<const ScoredImage> images) {
  std::map<std::int64_t, Category> categories;
  for (std::size_t image = 0; image < images.size(); ++image) {
    std::map<std::int64_t, Group> groups;
    for (const TrueBox& truth : images[image].truth) groups[truth.category].truths.push_back(truth);
    for (const FoundBox& found : images[image].found) {
      std::vector<FoundBox>& rivals = groups[found.category].found;
      if (rivals.size() < most_of_a_category) rivals.push_back(found);
    }
    for (const auto& [id, group] : groups) match(group, image, categories[id]);
  }
  for (auto& [id, category] : categories) std::ranges::stable_sort(category.outcomes, std::greater(), &Outcome::score);

  std::vector<std::array<double, 2>> resampled(resamplings);
  parallel_for(resamplings, [&](std::int64_t round) {
    std::mt19937_64 random(round);
    std::vector<int> copies(images.size());
    for (std::size_t draw = 0; draw < images.size(); ++draw) ++copies[random() % images.size()];
    resampled[round] = means(categories, copies);
  });
  const auto [ap, ap50] = means(categories, std::vector(images.size(), 1));
  return {with_interval(ap, resampled, 0), with_interval(ap50, resampled, 1)};
}

}  // namespace anybatch::scoring
