#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "anybatch/options.hpp"

// What calibration gathers. None of it depends on the order in which values come or on how they are cut into parts:
// it is made of extremes, integer counts and fixed-point sums. Values that are not finite are passed over.
namespace anybatch::quant {

struct Extremes {
  float magnitude = 0;
  float depth = 0;  ///< The largest magnitude of a negative value.

  void add(std::span<const float> values);
  void merge(const Extremes& other);
};

/// A histogram of magnitudes, whose maximum is known in advance. Zeros are left out, since any range represents them.
class Histogram {
 public:
  static constexpr int bins = 2048;

  explicit Histogram(const Extremes& extremes) : extremes_(extremes) {}

  void add(std::span<const float> values);
  void merge(const Histogram& other);

  /// That of the values that were added.
  float depth() const { return depth_; }
  const Extremes& extremes() const { return extremes_; }
  std::span<const std::int64_t, bins> counts() const { return counts_; }

 private:
  Extremes extremes_;
  float depth_ = 0;
  std::array<std::int64_t, bins> counts_{};
};

/// The magnitude at which 8-bit values should saturate. `method` is not `automatic`.
float choose_limit(const Histogram& histogram, CalibMethod method);

/// How far the columns of a tensor are evened out.
struct Balancing {
  float power;       ///< Of their relative magnitudes; 1 would make them equal.
  float alike;       ///< This part of them, the smallest, all count as the largest among them.
  float least_gain;  ///< By how much rounding must shrink for it to be done at all.
};
/// A depthwise filter reads one channel and has a scale of its own, so it takes any spread for nothing. What the power
/// lacks of 1 leaves small channels room for data that calibration did not see.
constexpr Balancing equalising{0.9F, 0, 1};
/// Other filters pay for the spread with their weights' bits, so only outliers are moved into them, as in SmoothQuant.
constexpr Balancing smoothing{0.7F, 0.9F, 2};

/// The mean of each column of some rows.
class ColumnMeans {
 public:
  void add(std::span<const float> row);
  std::vector<float> means() const;

 private:
  std::vector<__int128> sums_;
  std::int64_t rows_ = 0;
};

/// The channels of a tensor, which are the columns of its rows.
class ColumnStatistics {
 public:
  /// `values` are the rows of one sample.
  void add(std::span<const float> values, std::size_t columns);

  /// The share of the range for each column. Empty if there is nothing to gain, or if the rows had several widths.
  std::vector<float> shares(const Balancing& how) const;
  /// The correlation of each row with the next, or 0 if that is negative or unknown.
  float smoothness() const;

 private:
  std::vector<std::int32_t> largest_;  ///< The bits of floats.
  ColumnMeans means_;
  ColumnMeans squares_;
  ColumnMeans jumps_;  ///< The squares of the differences between neighbours.
  std::size_t rows_ = 0;
  bool is_ragged_ = false;
};

}  // namespace anybatch::quant
