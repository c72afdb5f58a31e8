#pragma once

#include <map>
#include <vector>

#include "calibration/statistics/rows.hpp"

// Each measure is fed a tensor's samples one by one, with a reference of the same shape. Its `value` is 1 where they
// agree. Its `noise` is a smooth error estimate that is stable on few samples, and that adds over independent errors as
// a variance does.
namespace anybatch::quant {

/// Top-1 agreement: how often a row of scores has the same argmax, its winner, as the reference.
class Winners {
 public:
  enum class Scores : std::uint8_t {
    logits,
    softmax,
    /// A single sigmoid is compared with its complement. With several, a row is weighted by its best score squared.
    sigmoid,
  };
  explicit Winners(Scores scores) : scores_(scores) {}

  Scores scores() const { return scores_; }
  void add(const Rows& own, const Rows& reference);

  /// The share of rows that agree. The commonest class, the background, weighs at most three times all the others.
  double value() const;
  /// The agreement to expect on new samples. A few hundred rows have too few flips to count, so it is extrapolated from
  /// near flips.
  double expected() const;
  double noise() const { return spread_ + error_ == 0 ? 0 : error_ / (spread_ + error_); }

 private:
  void add_row(std::span<float> own, std::span<float> reference, double weight);
  double rows_that_count() const;

  Scores scores_;
  std::map<int64_t, double> wins_;  ///< The weight of the reference's rows, by their winner.
  double one_row_each_ = 0;         ///< The weight of an average row of each sample.
  int64_t changes_ = 0;
  double changed_ = 0;
  double nearly_changed_ = 0;
  double error_ = 0;
  double spread_ = 0;
};

/// The mean intersection over union of boxes with the reference's.
class Overlap {
 public:
  enum class Boxes : std::uint8_t { corners, centre_and_size };
  explicit Overlap(Boxes boxes) : boxes_(boxes) {}

  void add(const Rows& own, const Rows& reference);

  double value() const { return count_ == 0 ? 1 : 1 - missed_ / count_; }
  double noise() const { return count_ == 0 ? 0 : squares_missed_ / count_; }

 private:
  Boxes boxes_;
  double count_ = 0;
  double missed_ = 0;
  double squares_missed_ = 0;
};

/// The cosine of all samples together, once the reference's mean is taken from both sides.
class CentredCosine {
 public:
  /// The granularity of the mean. A mean for each element needs several samples of one shape.
  enum class Mean : std::uint8_t { element, column, tensor };
  explicit CentredCosine(Mean mean) : mean_(mean) {}

  void add(const Rows& own, const Rows& reference);

  double value() const;
  double noise() const { return 1 - value(); }

 private:
  /// Values are summed relative to the first, so that a large offset causes no cancellation.
  struct Sums {
    float first = 0;
    int64_t count = 0;
    double own = 0;
    double reference = 0;
  };

  Mean mean_;
  std::vector<Sums> sums_;
  double product_ = 0;
  double own_squares_ = 0;
  double reference_squares_ = 0;
};

}  // namespace anybatch::quant
