#include "passes/factors.hpp"

namespace anybatch {
namespace {

bool divides(Size factor, Size size) { return identical(formal_quotient(size, factor) * factor, size); }

}  // namespace

std::optional<std::vector<Sizes>> factors_of(const Sizes& shape, const Sizes& other) {
  std::vector<Sizes> factors(shape.size());
  std::size_t next = other.size();
  Size theirs = 1;  // What is left of the other shape's current axis.
  for (std::size_t axis = shape.size(); axis-- > 0;) {
    for (Size ours = shape[axis]; !identical(ours, 1);) {
      while (identical(theirs, 1) && next > 0) theirs = other[--next];
      const Size factor = divides(theirs, ours) ? theirs : ours;
      if (identical(factor, 1) || !divides(factor, theirs)) return std::nullopt;
      factors[axis].insert(factors[axis].begin(), factor);
      ours /= factor;
      theirs /= factor;
    }
  }
  return factors;
}

Sizes flattened(const std::vector<Sizes>& factors) {
  Sizes shape;
  for (const Sizes& of_axis : factors) shape.insert(shape.end(), of_axis.begin(), of_axis.end());
  return shape;
}

}  // namespace anybatch
