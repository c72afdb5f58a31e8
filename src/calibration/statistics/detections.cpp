#include "calibration/statistics/detections.hpp"

#include <algorithm>
#include <functional>

#include "base/rows.hpp"

namespace anybatch::quant {
namespace {

/// Detectors are commonly read down to this score.
constexpr float likely = 0.25;
/// Where the samples hold fewer detections than this, the likeliest anchors stand in for them.
constexpr std::size_t fewest_anchors = 64;

/// Calls `visit` with the number of each sample and each of its rows.
template <class Visit>
void for_each_anchor(std::span<const Tensor> scores, int axis, const Visit& visit) {
  for (std::size_t sample = 0; sample < scores.size(); ++sample) {
    const std::vector<float> values = as_floats(scores[sample]);
    const Rows rows(values, scores[sample].shape(), axis);
    std::vector<float> row(rows.width());
    for (int64_t i = 0; i < rows.count(); ++i) {
      rows.read(i, row);
      visit(sample, std::span(row));
    }
  }
}

/// The class of a softmax that has most of the probability.
std::size_t background_of(std::span<const Tensor> scores, int axis) {
  std::vector<double> sums;
  for_each_anchor(scores, axis, [&](std::size_t /*sample*/, std::span<const float> row) {
    sums.resize(std::max(sums.size(), row.size()));
    std::ranges::transform(row, sums, sums.begin(), std::plus());
  });
  return std::ranges::max_element(sums) - sums.begin();
}

}  // namespace

std::optional<RowChoice> likely_anchors(const Fidelity& fidelity, std::span<const Tensor> scores) {
  const std::optional<Winners::Scores> kind = fidelity.scores();
  if (!kind || kind == Winners::Scores::logits) return std::nullopt;
  const bool has_background = kind == Winners::Scores::softmax;
  const std::size_t background = has_background ? background_of(scores, fidelity.axis()) : 0;
  std::vector<std::vector<float>> best(scores.size());
  std::vector<float> all;
  for_each_anchor(scores, fidelity.axis(), [&](std::size_t sample, std::span<float> row) {
    if (has_background && background < row.size()) row[background] = 0;
    float score = 0;  // So a NaN is passed over.
    for (const float each : row) score = std::max(score, each);
    best[sample].push_back(all.emplace_back(score));
  });
  if (all.size() < fewest_anchors) return std::nullopt;
  std::ranges::nth_element(all, all.begin() + fewest_anchors - 1, std::greater());
  const float least = std::min(likely, all[fewest_anchors - 1]);

  RowChoice chosen(scores.size());
  std::size_t count = 0;
  for (std::size_t sample = 0; sample < scores.size(); ++sample) {
    for (int64_t i = 0; i < std::ssize(best[sample]); ++i) {
      if (best[sample][i] >= least) chosen[sample].push_back(i);
    }
    count += chosen[sample].size();
  }
  return 2 * count < all.size() ? std::optional(chosen) : std::nullopt;
}

std::vector<float> gathered(const Rows& rows, std::span<const int64_t> chosen) {
  std::vector<float> values(chosen.size() * rows.width());
  for (std::size_t i = 0; i < chosen.size(); ++i)
    rows.read(chosen[i], std::span(values).subspan(i * rows.width(), rows.width()));
  return values;
}

}  // namespace anybatch::quant
