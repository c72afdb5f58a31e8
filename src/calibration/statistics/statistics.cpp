#include "calibration/statistics/statistics.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <numeric>

namespace anybatch::quant {
namespace {

constexpr std::int32_t infinity_bits = 0x7F80'0000;
constexpr int fraction_bits = 40;

/// The bits of a magnitude, or 0 if it is not finite. As integers they keep their order, and the comparison vectorises.
std::int32_t magnitude_bits(float value) {
  const std::int32_t bits = std::bit_cast<std::int32_t>(value) & std::numeric_limits<std::int32_t>::max();
  return bits < infinity_bits ? bits : 0;
}

}  // namespace

void Extremes::add(std::span<const float> values) {
  std::int32_t largest = 0;
  std::int32_t deepest = 0;
  for (const float value : values) {
    const std::int32_t bits = magnitude_bits(value);
    largest = bits > largest ? bits : largest;
    const std::int32_t below_zero = bits & std::bit_cast<std::int32_t>(value) >> 31;
    deepest = below_zero > deepest ? below_zero : deepest;
  }
  merge({std::bit_cast<float>(largest), std::bit_cast<float>(deepest)});
}

void Extremes::merge(const Extremes& other) {
  magnitude = std::max(magnitude, other.magnitude);
  depth = std::max(depth, other.depth);
}

void Histogram::add(std::span<const float> values) {
  const float bins_per_unit = bins / extremes_.magnitude;
  if (!std::isfinite(bins_per_unit)) return;
  // Branch-free, since about half the values after a ReLU are zero and a branch would be mispredicted. Neighbours often
  // fall in one bin, so they take turns among several tallies, and no increment waits for the one before.
  constexpr std::size_t strip = 1024;
  constexpr std::size_t tallies = 4;
  std::array<std::int32_t, strip> places{};
  std::vector<std::array<std::int64_t, bins + 1>> counts(tallies);  // The first of each is for zeros.
  for (std::size_t first = 0; first < values.size(); first += strip) {
    const std::span<const float> some = values.subspan(first, std::min(strip, values.size() - first));
    for (std::size_t i = 0; i < some.size(); ++i) {
      const std::int32_t bits = magnitude_bits(some[i]);
      const auto place = std::bit_cast<std::int32_t>(std::bit_cast<float>(bits) * bins_per_unit);
      const auto bin = std::bit_cast<float>(std::min(place, std::bit_cast<std::int32_t>(bins - 1.F)));
      places[i] = static_cast<std::int32_t>(bin) + static_cast<std::int32_t>(bits != 0);
    }
    for (std::size_t i = 0; i < some.size(); ++i) ++counts[i % tallies][places[i]];
    Extremes own;
    own.add(some);
    depth_ = std::max(depth_, own.depth);
  }
  for (const auto& tally : counts)
    std::transform(counts_.begin(), counts_.end(), tally.begin() + 1, counts_.begin(), std::plus());
}

void Histogram::merge(const Histogram& other) {
  std::ranges::transform(counts_, other.counts_, counts_.begin(), std::plus());
  depth_ = std::max(depth_, other.depth_);
}

void ColumnMeans::add(std::span<const float> row) {
  constexpr double largest = 0x1p40;
  sums_.resize(std::max(sums_.size(), row.size()));
  for (std::size_t i = 0; i < row.size(); ++i) {
    if (std::abs(row[i]) < largest) sums_[i] += static_cast<__int128>(std::ldexp(double{row[i]}, fraction_bits));
  }
  ++rows_;
}

std::vector<float> ColumnMeans::means() const {
  std::vector<float> means;
  means.reserve(sums_.size());
  for (const __int128 sum : sums_) {
    const __int128 mean = sum / rows_;
    means.push_back(static_cast<float>(std::ldexp(static_cast<double>(mean), -fraction_bits)));
  }
  return means;
}

void ColumnStatistics::add(std::span<const float> values, std::size_t columns) {
  if (values.empty()) return;
  is_ragged_ = is_ragged_ || (!largest_.empty() && largest_.size() != columns);
  largest_.resize(columns);
  const std::size_t rows = values.size() / columns;
  rows_ += rows;
  // The sums are locals, so that the compiler sees that they overlap nothing.
  constexpr std::size_t strip = 256;
  std::array<std::vector<float>, 3> means;  // Of the values, their squares, and the squares of their jumps.
  for (std::size_t first = 0; first < columns; first += strip) {
    const std::size_t count = std::min(strip, columns - first);
    std::array<std::int32_t, strip> largest{};
    std::array<std::array<float, strip>, means.size()> sums{};
    for (std::size_t row = 0; row < rows; ++row) {
      const float* own = &values[row * columns + first];
      const float* previous = row == 0 ? own : own - columns;
      for (std::size_t i = 0; i < count; ++i) {
        const std::int32_t bits = magnitude_bits(own[i]);
        largest[i] = bits > largest[i] ? bits : largest[i];
        sums[0][i] += own[i];
        sums[1][i] += own[i] * own[i];
        sums[2][i] += (own[i] - previous[i]) * (own[i] - previous[i]);
      }
    }
    for (std::size_t i = 0; i < count; ++i) {
      largest_[first + i] = std::max(largest_[first + i], largest[i]);
      for (std::size_t k = 0; k < 2; ++k) means[k].push_back(sums[k][i] / static_cast<float>(rows));
      if (rows > 1) means[2].push_back(sums[2][i] / static_cast<float>(rows - 1));
    }
  }
  means_.add(means[0]);
  squares_.add(means[1]);
  if (rows > 1) jumps_.add(means[2]);
}

std::vector<float> ColumnStatistics::shares(const Balancing& how) const {
  // The largest of a few values, such as one pooled feature for each sample, says too little of the next.
  constexpr std::size_t fewest_rows = 512;
  // A column that was seen asleep may wake.
  constexpr float least_ratio = 1.F / 256;
  if (is_ragged_ || rows_ < fewest_rows || std::ranges::max(largest_) == 0) return {};
  std::vector<float> ratios(largest_.size());
  const auto largest = std::bit_cast<float>(std::ranges::max(largest_));
  std::ranges::transform(largest_, ratios.begin(),
                         [&](std::int32_t bits) { return std::bit_cast<float>(bits) / largest; });
  std::vector<float> shares = ratios;
  std::ranges::sort(ratios);
  const auto alike = static_cast<std::size_t>(how.alike * static_cast<float>(ratios.size() - 1));
  double squares = 0;
  for (float& share : shares) {
    share = std::pow(std::max({share, ratios[alike], least_ratio}), how.power);
    squares += share * share;
  }
  return std::sqrt(static_cast<double>(shares.size()) / squares) > how.least_gain ? shares : std::vector<float>();
}

float ColumnStatistics::smoothness() const {
  const std::vector<float> jumps = jumps_.means();
  if (is_ragged_ || jumps.empty()) return 0;
  const std::vector<float> squares = squares_.means();
  double variance = std::accumulate(squares.begin(), squares.end(), 0.0);
  for (const double mean : means_.means()) variance -= mean * mean;
  const double unshared = std::accumulate(jumps.begin(), jumps.end(), 0.0) / 2;
  return variance > unshared ? static_cast<float>(1 - unshared / variance) : 0;
}

}  // namespace anybatch::quant
