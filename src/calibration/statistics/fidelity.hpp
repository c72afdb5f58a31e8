#pragma once

#include <optional>
#include <string>
#include <variant>

#include "calibration/statistics/measures.hpp"

// Choosing the measure that fits what a user reads from a tensor.
namespace anybatch::quant {

/// What the model's nodes and names suggest that a tensor holds.
struct Clues {
  enum class Holds : std::uint8_t {
    unknown,
    products,  ///< What a convolution or matrix product gave: logits or features.
    sigmoids,
    scores,
    boxes,
    features,
  };
  Holds holds = Holds::unknown;
  /// The axis of its classes or features, if known. A negative one counts from the end.
  std::optional<int> axis;
  /// It still has a convolution's layout, with the channels before the pixels.
  bool channels_first = false;
};

/// Compares a tensor with its reference by the measure that fits its use: top-1 agreement, IoU or a centred cosine.
class Fidelity {
 public:
  /// `references` are some of the reference's samples, at least one. They settle the measure where the clues do not.
  Fidelity(const Clues& clues, std::span<const Tensor> references);

  /// "winners", "iou" or "centred_cosine".
  std::string measure() const;
  /// What the measure must reach to be as strict as this cosine.
  double required(double min_similarity) const;
  /// How many rows of scores a sample has, or 0 under another measure.
  int64_t winners() const { return std::holds_alternative<Winners>(measure_) ? rows_ : 0; }
  /// What those scores are.
  std::optional<Winners::Scores> scores() const;
  /// The axis that its rows lie along.
  int axis() const { return axis_; }

  /// Of a blank measure: the same for samples that are matrices of some of the rows, and a plainer one.
  Fidelity for_gathered_rows() const;
  Fidelity as_centred_cosine() const;

  /// A sample of another size, or with an infinity or NaN that the reference lacks, counts as all wrong.
  void add(std::span<const float> values, std::span<const float> reference, const Shape& shape);

  /// See calibration/statistics/measures.hpp.
  double value() const;
  double expected() const;
  double noise() const;
  /// The expected error over the one that `min_similarity` allows, as a ratio of variances.
  double excess(double min_similarity) const;

 private:
  double whole_share() const;

  std::variant<CentredCosine, Winners, Overlap> measure_;
  std::optional<CentredCosine> in_doubt_;  ///< A second measure, for tensors that are only guessed to be scores.
  std::optional<CentredCosine> pooled_;    ///< One for the mean row of features, such as of a text's tokens.
  bool is_embedding_ = false;              ///< Each sample is one row of features.
  int axis_ = -1;
  int64_t rows_ = 0;
  int64_t samples_ = 0;
  int64_t broken_ = 0;
};

}  // namespace anybatch::quant
