#pragma once

#include <limits>
#include <span>

#include "graph/graph.hpp"

namespace anybatch {

/// What all elements of a value lie between, ends included. It follows the arithmetic that indices are computed by.
struct Bounds {
  double low = -std::numeric_limits<double>::infinity();
  double high = std::numeric_limits<double>::infinity();

  bool within(double first, double last) const { return first <= low && high <= last; }
};

Bounds bounds_of(const TensorView& tensor);
/// Of a value that is no constant, given those of its operands.
Bounds bounds_of(const Value& value, std::span<const Bounds> operands);

}  // namespace anybatch
