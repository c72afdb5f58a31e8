// An expansion writes a term such as x - mean anew for each use. Within one kernel the copies become one step. A row
// that takes several kernels is bound by memory, and each of them then computes the term instead of loading it.
#include "builder/composites.hpp"

#include <algorithm>
#include <numbers>

#include "builder/functions.hpp"

namespace anybatch {
namespace {

using Kind = op::Normalize::Kind;

/// Multiplies by a reciprocal, and so divides once for each row instead of once for each element.
Value expansion_of(const op::Normalize& op, const Value& x) {
  if (op.kind == Kind::rms) return x * (1 / sqrt(mean(x * x, op.axes) + op.epsilon));
  if (op.kind == Kind::standard) {
    const Value average = mean(x, op.axes);
    const Value scale = 1 / deviation(x, average, op.axes, op.epsilon);
    return (x - average) * scale;
  }
  const Value largest = reduce(ReduceOp::max, x, op.axes);  // Taken off so that exp cannot overflow.
  if (op.kind == Kind::softmax) {
    const Value scale = 1 / sum(exp(x - largest), op.axes);
    return exp(x - largest) * scale;
  }
  // The largest term is exactly 1. Leaving it out of the sum keeps the digits of a probability near 1.
  const auto is_top = [&] { return equal(x - largest, like(x, 0)); };
  const Value others = sum(where(is_top(), like(x, 0), exp(x - largest)), op.axes);
  const Value logarithm = log1p(others + (sum(cast(is_top(), x.dtype()), op.axes) - 1));
  return x - largest - logarithm;
}

Value expansion_of(const op::Attention& op, const Value& scores, const Value& values) {
  Value weights = softmax(scores, {scores.rank() - 1});
  if (op.zero_for_nan) weights = where(is_nan(weights), like(weights, 0), weights);
  return apply(op::MatMul{op.arithmetic}, {weights, values});
}

Value expansion_of_gelu(ScalarOp function, const Value& x) {
  constexpr double sqrt_2_over_pi = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  const Value curve = function == ScalarOp::gelu ? map(ScalarOp::erf, {x * (1 / std::numbers::sqrt2)})
                                                 : tanh((x + x * x * x * gelu_tanh_cubic) * sqrt_2_over_pi);
  return x * 0.5 * (curve + 1);
}

Value expansion_of_nearest_e4m3(const Value& unclamped) {
  constexpr double subnormal_step = smallest_normal_e4m3 / 8;
  const Value x = clamp(unclamped, -largest_e4m3, largest_e4m3);
  const Value spread = x * (0x1p20 + 1);  // Veltkamp's splitting, which keeps 4 of f32's 24 bits.
  return where(less(abs(x), like(x, smallest_normal_e4m3)), round(x * (1 / subnormal_step)) * subnormal_step,
               spread - (spread - x));
}

Value normalized(op::Normalize op, const Value& x) {
  std::ranges::sort(op.axes);
  std::erase_if(op.axes, [&](int axis) { return x.dim(axis) == 1; });
  return op.axes.empty() ? expansion_of(op, x) : apply(std::move(op), {x});
}

}  // namespace

Value gelu(const Value& x, bool approximate) { return map(approximate ? ScalarOp::gelu_tanh : ScalarOp::gelu, {x}); }

Value softmax(const Value& x, const Axes& axes) { return normalized({Kind::softmax, axes}, x); }

Value log_softmax(const Value& x, const Axes& axes) { return normalized({Kind::log_softmax, axes}, x); }

Value standardized(const Value& x, const Axes& axes, double epsilon) {
  return normalized({Kind::standard, axes, epsilon}, x);
}

Value rms_normalized(const Value& x, const Axes& axes, double epsilon) {
  return normalized({Kind::rms, axes, epsilon}, x);
}

Value deviation(const Value& x, const Value& average, const Axes& axes, double epsilon) {
  const Value centred = x - average;
  return sqrt(mean(centred * centred, axes) + epsilon);
}

Value expanded(const Op& op, std::vector<Value> operands) {
  if (const auto* norm = std::get_if<op::Normalize>(&op)) return expansion_of(*norm, operands[0]);
  if (const auto* attention = std::get_if<op::Attention>(&op))
    return expansion_of(*attention, operands[0], operands[1]);
  const auto* map = std::get_if<op::Map>(&op);
  if (map != nullptr && is_gelu(map->function)) return expansion_of_gelu(map->function, operands[0]);
  if (map != nullptr && map->function == ScalarOp::nearest_e4m3) return expansion_of_nearest_e4m3(operands[0]);
  return apply(op, std::move(operands));
}

}  // namespace anybatch
