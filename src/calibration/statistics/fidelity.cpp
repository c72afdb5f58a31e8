#include "calibration/statistics/fidelity.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <numeric>
#include <utility>

namespace anybatch::quant {
namespace {

using Holds = Clues::Holds;
using References = std::span<const Tensor>;

/// The loss of top-1 agreement, and of IoU, allowed for each unit of the relative error that `min_similarity` allows.
constexpr double winners_per_error = 0.25;
constexpr double iou_per_error = 0.5;
/// A tensor that is only guessed to be scores must pass the centred cosine too, with this many times the variance.
constexpr double slack_in_doubt = 4;
/// An embedding loses about as large a share of its nearest neighbours as its relative error. So it is allowed half the
/// usual error, which is this part of the variance.
constexpr double slack_of_embeddings = 0.25;

template <class Visit>
void for_each_row(References references, int axis, const Visit& visit) {
  for (const Tensor& tensor : references) {
    const Rows rows(tensor.values<float>(), tensor.shape(), axis);
    std::vector<float> row(rows.width());
    for (int64_t i = 0; i < rows.count(); ++i) {
      rows.read(i, row);
      visit(row);
    }
  }
}

int class_axis(const Clues& clues, const Shape& shape) {
  if (clues.axis) return *clues.axis;
  if (!clues.channels_first || shape.size() < 3) return -1;
  return shape.size() == 3 && shape.front() > 1 ? 0 : 1;
}

/// The axis of size 4 that would hold a box.
std::optional<int> box_axis(const Clues& clues, const Shape& shape) {
  const bool named = clues.holds == Holds::boxes;
  if (clues.holds == Holds::scores || clues.holds == Holds::features || shape.empty()) return std::nullopt;
  // A sample of just four numbers could be four classes, so it counts as a box only by name.
  if (shape.back() == 4 && (named || (shape.size() > 1 && element_count(shape) > 4 && !clues.channels_first)))
    return -1;
  if (shape.size() > 2 && shape[1] == 4 && (named || shape.size() == 3)) return 1;
  return std::nullopt;
}

/// None if the numbers are not decoded boxes, such as offsets from anchors.
std::optional<Overlap::Boxes> box_format(References references, int axis) {
  double count = 0;
  double ordered = 0;
  double sized = 0;
  for_each_row(references, axis, [&](std::span<const float> box) {
    if (box.size() != 4) return;
    ++count;
    ordered += box[2] >= box[0] && box[3] >= box[1] ? 1 : 0;
    sized += box[2] >= 0 && box[3] >= 0 ? 1 : 0;
  });
  if (ordered > 0.95 * count) return Overlap::Boxes::corners;
  if (sized > 0.95 * count) return Overlap::Boxes::centre_and_size;
  return std::nullopt;
}

/// Whether the argmax changes, or nearly changes, between rows. If not, constant offsets decide it and it measures
/// nothing.
bool is_contested(References references, int axis) {
  std::optional<int64_t> first_winner;
  double narrowest = std::numeric_limits<double>::infinity();
  double widest = -narrowest;
  for_each_row(references, axis, [&](std::span<float> row) {
    if (!first_winner) first_winner = std::ranges::max_element(row) - row.begin();
    if (*first_winner >= std::ssize(row)) return;
    const float own = std::exchange(row[*first_winner], -std::numeric_limits<float>::infinity());
    const double margin = own - std::ranges::max(row);
    narrowest = std::min(narrowest, margin);
    widest = std::max(widest, margin);
  });
  return narrowest < widest / 2;
}

/// A multiple of 32 is usually a feature size, unless it is as large as a vocabulary.
bool is_round(int64_t width) { return width % 32 == 0 && width < 8192; }

/// None unless the rows are class scores whose argmax is informative.
std::optional<Winners::Scores> score_format(Holds holds, References references, int axis, int64_t width) {
  // Up to four columns may be colours or coordinates, and if they are classes the centred cosine guards them well.
  const bool many = width > 4;
  const bool may_be = holds == Holds::scores || (holds == Holds::sigmoids && (many || width == 1)) ||
                      (holds == Holds::products && many && !is_round(width));
  if (!may_be || (holds != Holds::scores && width > 1 && !is_contested(references, axis))) return std::nullopt;
  bool probabilities = true;
  bool sum_to_one = width > 1;
  std::array<bool, 2> sides{};
  for_each_row(references, axis, [&](std::span<const float> row) {
    probabilities = probabilities && std::ranges::all_of(row, [](float x) { return x >= 0 && x <= 1; });
    sum_to_one = sum_to_one && std::abs(std::accumulate(row.begin(), row.end(), 0.0) - 1) < 0.01;
    sides.at(row[0] > 0.5F ? 1 : 0) = true;
  });
  if (width == 1 && !(sides[0] && sides[1])) return std::nullopt;
  if (probabilities) return sum_to_one ? Winners::Scores::softmax : Winners::Scores::sigmoid;
  return width > 1 ? std::optional(Winners::Scores::logits) : std::nullopt;
}

CentredCosine::Mean finest_mean(References references) {
  using Mean = CentredCosine::Mean;
  if (references.size() < 2) return Mean::tensor;
  const auto like_first = [&](const Tensor& tensor) { return tensor.shape() == references.front().shape(); };
  return std::ranges::all_of(references, like_first) ? Mean::element : Mean::column;
}

std::vector<float> mean_row(const Rows& rows) {
  std::vector<float> mean(rows.width());
  std::vector<float> row(rows.width());
  for (int64_t i = 0; i < rows.count(); ++i) {
    rows.read(i, row);
    for (std::size_t k = 0; k < row.size(); ++k) mean[k] += row[k] / static_cast<float>(rows.count());
  }
  return mean;
}

}  // namespace

Fidelity::Fidelity(const Clues& clues, References references) : measure_(CentredCosine(finest_mean(references))) {
  const Tensor& first = references.front();
  if (const auto axis = box_axis(clues, first.shape())) {
    if (const auto boxes = box_format(references, *axis)) {
      axis_ = *axis;
      measure_ = Overlap(*boxes);
      return;
    }
  }
  axis_ = class_axis(clues, first.shape());
  const Rows rows(first.values<float>(), first.shape(), axis_);
  rows_ = rows.count();
  if (const auto scores = score_format(clues.holds, references, axis_, rows.width())) {
    if (clues.holds != Holds::scores) in_doubt_ = std::get<CentredCosine>(measure_);
    measure_ = Winners(*scores);
  } else if (rows_ == 1) {
    is_embedding_ = clues.holds == Holds::features || is_round(rows.width());
  } else if (clues.holds == Holds::features && references.size() > 1) {
    pooled_.emplace(CentredCosine::Mean::column);
  }
}

std::optional<Winners::Scores> Fidelity::scores() const {
  const auto* winners = std::get_if<Winners>(&measure_);
  return winners != nullptr ? std::optional(winners->scores()) : std::nullopt;
}

Fidelity Fidelity::for_gathered_rows() const {
  Fidelity own = *this;
  own.axis_ = -1;
  if (own.in_doubt_) own.in_doubt_.emplace(CentredCosine::Mean::column);
  if (std::holds_alternative<CentredCosine>(measure_)) own.measure_ = CentredCosine(CentredCosine::Mean::column);
  return own;
}

Fidelity Fidelity::as_centred_cosine() const {
  Fidelity own = *this;
  own.measure_ = CentredCosine(CentredCosine::Mean::column);
  own.in_doubt_.reset();
  return own;
}

std::string Fidelity::measure() const {
  constexpr std::array names = {"centred_cosine", "winners", "iou"};
  return names.at(measure_.index());
}

double Fidelity::required(double min_similarity) const {
  if (min_similarity == 0) return 0;
  if (is_embedding_) return 1 - slack_of_embeddings * (1 - min_similarity);
  if (std::holds_alternative<CentredCosine>(measure_)) return min_similarity;
  const double relative_error = std::sqrt(2 * (1 - min_similarity));
  return 1 - relative_error * (std::holds_alternative<Winners>(measure_) ? winners_per_error : iou_per_error);
}

void Fidelity::add(std::span<const float> values, std::span<const float> reference, const Shape& shape) {
  const auto comparable = [](float x, float y) {
    return std::isfinite(x - y) || x == y || (std::isnan(x) && std::isnan(y));
  };
  ++samples_;
  if (std::ranges::equal(values, reference, comparable)) {
    std::visit([&](auto& measure) { measure.add({values, shape, axis_}, {reference, shape, axis_}); }, measure_);
    if (in_doubt_) in_doubt_->add({values, shape, axis_}, {reference, shape, axis_});
    if (pooled_) {
      const std::vector<float> own = mean_row({values, shape, axis_});
      const std::vector<float> exact = mean_row({reference, shape, axis_});
      pooled_->add({own, {std::ssize(own)}, 0}, {exact, {std::ssize(exact)}, 0});
    }
  } else {
    ++broken_;
  }
}

double Fidelity::whole_share() const {
  return broken_ == 0 ? 1 : 1 - static_cast<double>(broken_) / static_cast<double>(samples_);
}

double Fidelity::value() const {
  return whole_share() * std::visit([](const auto& measure) { return measure.value(); }, measure_);
}

double Fidelity::expected() const {
  const auto* winners = std::get_if<Winners>(&measure_);
  return winners != nullptr ? whole_share() * winners->expected() : value();
}

double Fidelity::excess(double min_similarity) const {
  const double ratio = (1 - expected()) / std::max(1 - required(min_similarity), 1e-12);
  const auto excess_of = [&](const std::optional<CentredCosine>& cosine, double slack) {
    return cosine ? cosine->noise() / std::max(1 - min_similarity, 1e-12) / slack : 0;
  };
  return std::max({std::holds_alternative<CentredCosine>(measure_) ? ratio : ratio * ratio,
                   excess_of(in_doubt_, slack_in_doubt), excess_of(pooled_, slack_of_embeddings)});
}

double Fidelity::noise() const {
  const double pooled = pooled_ ? pooled_->noise() / slack_of_embeddings : 0;
  return 1 - whole_share() + pooled + std::visit([](const auto& measure) { return measure.noise(); }, measure_);
}

}  // namespace anybatch::quant
