#include "passes/weights.hpp"

#include <algorithm>
#include <cmath>

#include "builder/build.hpp"
#include "builder/lazy_constants.hpp"

namespace anybatch {

bool is_coded(const Value& weights) {
  // A window of a few channels, as in a stem, is slow unless it is rewritten, and has few weights anyway.
  return weights.lazy() && weights.lazy()->recipe().codes &&
         (weights.dim(1) * weights.dim(2) == 1 || weights.dim(3) % 8 == 0);
}

bool stays_lazy(const Value& conv, const Target& target) {
  const op::Conv& geometry = *conv.as<op::Conv>();
  const Value& filters = conv.operand(1);
  if (!target.takes_lazy_weights || !filters.lazy()) return false;
  if (filters.dtype() != DType::f32) {
    const bool is_matrix = geometry.groups == 1 && filters.dim(1) * filters.dim(2) == 1;
    return target.interprets_nests && filters.dtype() == DType::i8 && is_matrix && filters.dim(3) % 2 == 0;
  }
  constexpr int64_t largest_small_group = 16;  // Such layers have few weights, and CPU kernels of their own.
  if (target.interprets_nests && stored_codes(filters) == nullptr)
    return geometry.groups == 1 || filters.dim(3) > largest_small_group;
  const bool is_unrounded = geometry.arithmetic != Arithmetic::f16 || (target.stores_half && is_coded(filters));
  return is_unrounded && geometry.groups == 1 && (filters.dim(1) * filters.dim(2) == 1 || is_coded(filters));
}

float largest_magnitude(const Value& weights) {
  if (const StoredCodes* stored = stored_codes(weights)) return stored->largest_magnitude();
  if (const auto lazy = weights.lazy()) {
    const Value x = constant((lazy->recipe().halves ? lazy->recipe().halves : lazy)->made());
    const auto extreme = [&](ReduceOp function) { return apply(op::Reduce{function, axis_range(0, x.rank())}, {x}); };
    return static_cast<float>(element_of(*max(extreme(ReduceOp::max), -extreme(ReduceOp::min)).constant(), 0).real);
  }
  float largest = 0;
  for (const float weight : weights.constant()->values<float>()) largest = std::max(largest, std::abs(weight));
  return largest;
}

}  // namespace anybatch
