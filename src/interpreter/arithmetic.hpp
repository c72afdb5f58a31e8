#pragma once

#include <algorithm>
#include <cmath>
#include <type_traits>

#include "anybatch/error.hpp"
#include "graph/scalar.hpp"

// Arithmetic on single elements as ScalarOp defines it, where C++ defines it otherwise or not at all.
namespace anybatch {

/// What ScalarOp::wrap_index throws.
class IndexOutOfRange : public Error {
 public:
  IndexOutOfRange(std::int64_t index, std::int64_t size);
};

/// Integers of every type are widened to one unsigned type, whose overflow is defined to wrap.
template <class T>
auto wrapping(T x) {
  if constexpr (std::is_integral_v<T>) {
    return static_cast<std::uint64_t>(x);
  } else {
    return x;
  }
}

template <class T>
T combine(ReduceOp op, T a, T b) {
  if (op == ReduceOp::sum) return static_cast<T>(wrapping(a) + wrapping(b));
  if (op == ReduceOp::product) return static_cast<T>(wrapping(a) * wrapping(b));
  if constexpr (std::is_floating_point_v<T>) {
    if (std::isnan(b)) return b;
  }
  return op == ReduceOp::min ? std::min(a, b) : std::max(a, b);
}

}  // namespace anybatch
