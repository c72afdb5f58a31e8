#include "calibration/statistics/accuracy.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

namespace anybatch::quant {

void Agreement::add(std::span<const float> values, std::span<const float> reference) {
  bool comparable = values.size() == reference.size();
  double product = 0;
  double own = 0;
  double other = 0;
  double squared_error = 0;
  double largest_error = 0;
  for (std::size_t i = 0; comparable && i < values.size(); ++i) {
    const double x = values[i];
    const double y = reference[i];
    if (!std::isfinite(x - y)) {
      comparable = x == y || (std::isnan(x) && std::isnan(y));
      continue;
    }
    product += x * y;
    own += x * x;
    other += y * y;
    squared_error += (x - y) * (x - y);
    largest_error = std::max(largest_error, std::abs(x - y));
  }
  squared_error_ += squared_error;
  largest_error_ = std::max(largest_error_, largest_error);
  double cosine = own == other ? 1 : 0;
  if (own > 0 && other > 0) cosine = std::min(product / std::sqrt(own * other), 1.0);
  if (!comparable) {
    cosine = 0;
    squared_error_ = largest_error_ = std::numeric_limits<double>::infinity();
  }
  ++samples_;
  cosines_ += cosine;
  lowest_cosine_ = std::min(lowest_cosine_, cosine);
  squared_reference_ += other;
}

double Agreement::relative_error() const {
  return squared_error_ == 0 ? 0 : std::sqrt(squared_error_ / squared_reference_);
}

}  // namespace anybatch::quant
