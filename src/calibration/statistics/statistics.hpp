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
  bool negative = false;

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

  const Extremes& extremes() const { return extremes_; }
  std::span<const std::int64_t, bins> counts() const { return counts_; }

 private:
  Extremes extremes_;
  std::array<std::int64_t, bins> counts_{};
};

/// The magnitude at which 8-bit values should saturate. `method` is not `automatic`.
float choose_limit(const Histogram& histogram, CalibMethod method);

/// The mean of each column of some rows.
class ColumnMeans {
 public:
  void add(std::span<const float> row);
  std::vector<float> means() const;

 private:
  std::vector<__int128> sums_;
  std::int64_t rows_ = 0;
};

}  // namespace anybatch::quant
