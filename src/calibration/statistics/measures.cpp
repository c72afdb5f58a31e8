#include "calibration/statistics/measures.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <ranges>

namespace anybatch::quant {
namespace {

/// Errors are magnified by this factor to find near flips. Margins are about uniform near 0, so flips grow in
/// proportion to the error.
constexpr float magnified = 4;

int64_t winner_of(std::span<const float> row) { return std::ranges::max_element(row) - row.begin(); }

/// Turns probabilities into log-probabilities, whose errors are of uniform size. Those far below the best are clamped.
void take_logarithms(std::span<float> row, float best) {
  const float least = std::max(best * 1e-4F, std::numeric_limits<float>::min());
  for (float& probability : row) probability = std::log(std::max(probability, least));
}

struct Interval {
  double low;
  double high;

  double length() const { return std::max(high - low, 0.0); }
  Interval within(const Interval& other) const { return {std::max(low, other.low), std::min(high, other.high)}; }
};

std::array<Interval, 2> sides_of(const Rows& rows, int64_t index, Overlap::Boxes boxes) {
  std::array<float, 4> box{};
  rows.read(index, box);
  if (boxes == Overlap::Boxes::corners) return {{{box[0], box[2]}, {box[1], box[3]}}};
  return {{{box[0] - box[2] / 2.0, box[0] + box[2] / 2.0}, {box[1] - box[3] / 2.0, box[1] + box[3] / 2.0}}};
}

}  // namespace

void Winners::add(const Rows& own, const Rows& reference) {
  const bool lone = reference.width() == 1;
  std::vector<float> ours(lone ? 2 : reference.width());
  std::vector<float> exact(ours.size());
  double weights = 0;
  for (int64_t i = 0; i < reference.count(); ++i) {
    own.read(i, ours);
    reference.read(i, exact);
    if (lone) {
      ours[1] = 1 - ours[0];
      exact[1] = 1 - exact[0];
    }
    const bool weighed = scores_ == Scores::sigmoid && !lone && reference.count() > 1;
    const double weight = weighed ? std::pow(double{std::ranges::max(exact)}, 2) : 1;
    if (!std::isfinite(weight)) continue;
    add_row(ours, exact, weight);
    weights += weight;
  }
  if (weights > 0) one_row_each_ += weights / static_cast<double>(reference.count());
}

void Winners::add_row(std::span<float> own, std::span<float> reference, double weight) {
  const int64_t winner = winner_of(reference);
  wins_[winner] += weight;
  if (reference[winner_of(own)] < reference[winner]) {
    ++changes_;
    changed_ += weight;
  }
  if (scores_ != Scores::logits) {
    take_logarithms(own, reference[winner]);
    take_logarithms(reference, reference[winner]);
  }
  // The negated error is just as likely, so both are counted, at half weight each.
  bool lost = false;
  bool lost_to_opposite = false;
  double count = 0;
  std::array<double, 2> margins{};  // Their sum, and that of their squares.
  std::array<double, 2> gains{};
  for (std::size_t k = 0; k < own.size(); ++k) {
    const double margin = reference[winner] - reference[k];
    const double gain = margin - (own[winner] - own[k]);
    if (!std::isfinite(gain)) continue;
    lost |= magnified * gain > margin;
    lost_to_opposite |= -magnified * gain > margin;
    ++count;
    margins = {margins[0] + margin, margins[1] + margin * margin};
    gains = {gains[0] + gain, gains[1] + gain * gain};
  }
  if (count == 0) return;
  nearly_changed_ += weight * ((lost ? 0.5 : 0) + (lost_to_opposite ? 0.5 : 0));
  spread_ += weight * (margins[1] - margins[0] * margins[0] / count);
  error_ += weight * (gains[1] - gains[0] * gains[0] / count);
}

double Winners::rows_that_count() const {
  double all = 0;
  double background = 0;
  for (const double wins : std::views::values(wins_)) {
    all += wins;
    background = std::max(background, wins);
  }
  if (scores_ == Scores::sigmoid && wins_.size() > 2) return all;  // Their weights have left the background out.
  return std::max({std::min(all, 4 * (all - background)), one_row_each_, changed_});
}

double Winners::value() const { return changed_ == 0 ? 1 : 1 - changed_ / rows_that_count(); }

double Winners::expected() const {
  // With many flips their count is a good estimate by itself, so the count less two standard errors is a lower bound.
  const double counted = changes_ == 0 ? 0 : changed_ * (1 - 2 / std::sqrt(static_cast<double>(changes_)));
  const double changing = std::max(nearly_changed_ / magnified, counted);
  return changing == 0 ? 1 : std::max(1 - changing / rows_that_count(), 0.0);
}

void Overlap::add(const Rows& own, const Rows& reference) {
  for (int64_t i = 0; reference.width() == 4 && i < reference.count(); ++i) {
    const auto [x, y] = sides_of(own, i, boxes_);
    const auto [exact_x, exact_y] = sides_of(reference, i, boxes_);
    const double area = exact_x.length() * exact_y.length();
    if (!std::isnormal(area)) continue;
    const double both = x.within(exact_x).length() * y.within(exact_y).length();
    const double iou = both / (area + x.length() * y.length() - both);
    const double missed = std::isfinite(iou) ? 1 - iou : 1;
    ++count_;
    missed_ += missed;
    squares_missed_ += missed * missed;
  }
}

void CentredCosine::add(const Rows& own, const Rows& reference) {
  const int64_t size = std::ssize(reference.values());
  const int64_t means = mean_ == Mean::element ? size : mean_ == Mean::column ? reference.width() : 1;
  sums_.resize(std::max(std::ssize(sums_), means));
  // Locals stay in registers, where members would be stored with each element.
  double product = 0;
  double own_squares = 0;
  double reference_squares = 0;
  for (int64_t i = 0; i < size; ++i) {
    if (!std::isfinite(own.values()[i]) || !std::isfinite(reference.values()[i])) continue;
    Sums& sums = sums_[mean_ == Mean::element ? i : mean_ == Mean::column ? reference.column_of(i) : 0];
    if (sums.count++ == 0) sums.first = reference.values()[i];
    const double x = double{own.values()[i]} - sums.first;
    const double y = double{reference.values()[i]} - sums.first;
    sums.own += x;
    sums.reference += y;
    product += x * y;
    own_squares += x * x;
    reference_squares += y * y;
  }
  product_ += product;
  own_squares_ += own_squares;
  reference_squares_ += reference_squares;
}

double CentredCosine::value() const {
  double product = product_;
  double own = own_squares_;
  double reference = reference_squares_;
  for (const Sums& sums : sums_) {
    if (sums.count == 0) continue;
    const double mean = sums.reference / static_cast<double>(sums.count);
    product -= mean * sums.own;
    own -= mean * (2 * sums.own - sums.reference);
    reference -= mean * sums.reference;
  }
  if (reference <= 0) return 1;  // The reference is constant, so only the plain cosine can judge it.
  return own <= 0 ? 0 : std::min(product / std::sqrt(own * reference), 1.0);
}

}  // namespace anybatch::quant
