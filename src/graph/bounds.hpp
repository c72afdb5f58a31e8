#pragma once

#include <cmath>
#include <limits>
#include <span>

#include "graph/graph.hpp"

namespace anybatch {

/// What all elements of a value lie between, ends included. NaN is left out of account.
struct Bounds {
  double low = -std::numeric_limits<double>::infinity();
  double high = std::numeric_limits<double>::infinity();

  bool within(double first, double last) const { return first <= low && high <= last; }
  bool is_finite() const { return std::isfinite(low) && std::isfinite(high); }
};

/// The least that holds both.
Bounds either(const Bounds& a, const Bounds& b);

Bounds bounds_of(const TensorView& tensor);
/// Of a value that is no constant, given those of its operands. It follows the arithmetic that indices are computed by.
Bounds bounds_of(const Value& value, std::span<const Bounds> operands);

}  // namespace anybatch
