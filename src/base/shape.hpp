#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "anybatch/tensor.hpp"

namespace anybatch {

using std::int64_t;
using Axes = std::vector<int>;
/// How far a step along each axis moves, in elements.
using Strides = std::vector<int64_t>;

/// No tensor may have more elements. Far above real needs, and low enough that offsets in bytes cannot overflow.
constexpr int64_t max_elements = int64_t{1} << 40;

/// Throws if a size is negative or the count passes `max_elements`.
int64_t element_count(const Shape& shape);
Strides dense_strides(const Shape& shape);
/// Such as "[1, 3, 224, 224]".
std::string to_string(const Shape& shape);

/// first, first + 1, ..., last - 1.
Axes axis_range(int first, int last);
Axes inverse(const Axes& order);

/// values[axes[0]], values[axes[1]], ...
template <class Vector>
Vector select_axes(const Vector& values, const Axes& axes) {
  Vector selected;
  selected.reserve(axes.size());
  for (const int axis : axes) selected.push_back(values.at(axis));
  return selected;
}

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t multiple) { return ceil_div(a, multiple) * multiple; }

}  // namespace anybatch
