#include "graph/bounds.hpp"

#include <algorithm>
#include <cmath>

namespace anybatch {
namespace {

/// The bounds of `x` wherever `test` holds, as far as that compares it with constants.
Bounds where_true(const Value& test, const Value& x, Bounds bounds) {
  if (test.is(ScalarOp::bit_and)) return where_true(test.operand(1), x, where_true(test.operand(0), x, bounds));
  if (!test.is(ScalarOp::less) && !test.is(ScalarOp::less_equal)) return bounds;
  const Tensor* floor = test.operand(1) == x ? test.operand(0).constant() : nullptr;
  const Tensor* ceiling = test.operand(0) == x ? test.operand(1).constant() : nullptr;
  if (floor != nullptr) bounds.low = std::max(bounds.low, bounds_of(*floor).low);
  if (ceiling != nullptr) {
    const double high = bounds_of(*ceiling).high;
    bounds.high = std::min(bounds.high, test.is(ScalarOp::less) ? std::nextafter(high, -HUGE_VAL) : high);
  }
  return bounds;
}

Bounds bounds_of_map(const Value& value, ScalarOp function, std::span<const Bounds> x) {
  switch (function) {
    case ScalarOp::min: return {std::min(x[0].low, x[1].low), std::min(x[0].high, x[1].high)};
    case ScalarOp::max: return {std::max(x[0].low, x[1].low), std::max(x[0].high, x[1].high)};
    case ScalarOp::select: return either(where_true(value.operand(0), value.operand(1), x[1]), x[2]);
    case ScalarOp::wrap_index: return {0, x[1].high - 1};
    default: break;
  }
  // Floats round, and narrower integers wrap.
  if (value.dtype() != DType::i64 || !std::ranges::all_of(x, &Bounds::is_finite)) return {};
  if (function == ScalarOp::cast) return {std::trunc(x[0].low), std::trunc(x[0].high)};
  if (function == ScalarOp::add) return {x[0].low + x[1].low, x[0].high + x[1].high};
  if (x[0].low < 0 || x.back().low < 0) return {};
  if (function == ScalarOp::mul) return {x[0].low * x[1].low, x[0].high * x[1].high};
  if (function == ScalarOp::div && x[1].low > 0) return {0, std::floor(x[0].high / x[1].low)};
  return {};
}

}  // namespace

Bounds either(const Bounds& a, const Bounds& b) { return {std::min(a.low, b.low), std::max(a.high, b.high)}; }

Bounds bounds_of(const TensorView& tensor) {
  Bounds bounds{HUGE_VAL, -HUGE_VAL};
  for (int64_t i = 0; i < tensor.size(); ++i) {
    const Literal element = element_of(tensor, i);
    const double x = is_float(element.dtype) ? element.real : static_cast<double>(element.integer);
    bounds = either(bounds, {x, x});
  }
  return bounds;
}

Bounds bounds_of(const Value& value, std::span<const Bounds> operands) {
  if (const auto* map = value.as<op::Map>()) return bounds_of_map(value, map->function, operands);
  if (value.as<op::View>() != nullptr || value.as<op::Gather>() != nullptr) return operands[0];
  if (value.as<op::TopK>() != nullptr) return {0, static_cast<double>(value.operand(0).dim(1) - 1)};
  if (value.as<op::Nms>() != nullptr) {
    return {-1, static_cast<double>(value.operand(1).dim(1) * value.operand(1).dim(2) - 1)};
  }
  if (value.as<op::Concat>() == nullptr) return {};
  Bounds bounds = operands[0];
  for (const Bounds& part : operands) bounds = either(bounds, part);
  return bounds;
}

}  // namespace anybatch
