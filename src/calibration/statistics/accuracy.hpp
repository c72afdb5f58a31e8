#pragma once

#include <cstdint>
#include <span>

namespace anybatch::quant {

/// How far the samples of a tensor lie from those of a reference.
class Agreement {
 public:
  /// Adds one sample. An infinity or NaN agrees only with the same.
  void add(std::span<const float> values, std::span<const float> reference);

  /// Of the samples' cosines. Two samples of zeros have the cosine 1, and two of different sizes 0.
  double mean_cosine() const { return samples_ == 0 ? 1 : cosines_ / static_cast<double>(samples_); }
  double lowest_cosine() const { return lowest_cosine_; }
  /// The L2 norm of all differences over that of the reference.
  double relative_error() const;
  double largest_error() const { return largest_error_; }

 private:
  std::int64_t samples_ = 0;
  double cosines_ = 0;
  double lowest_cosine_ = 1;
  double squared_error_ = 0;
  double squared_reference_ = 0;
  double largest_error_ = 0;
};

}  // namespace anybatch::quant
