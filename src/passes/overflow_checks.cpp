// An overflow is caught where the value is rounded, since the next ReLU, tanh or ArgMax may hide it. Interval
// arithmetic spares the kernels whose results are bounded, such as those that end in ReLU6, a gate or a max pool.
#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "passes/passes.hpp"

namespace anybatch {
namespace {

constexpr double infinity = std::numeric_limits<double>::infinity();

/// Bounds on a value. NaN is ignored, since rounding neither makes nor hides one.
struct Interval {
  double low = -infinity;
  double high = infinity;

  bool fits_f16() const { return low >= -largest_f16 && high <= largest_f16; }
  bool is_finite() const { return std::isfinite(low) && std::isfinite(high); }
};

constexpr Interval all_of_f16{-largest_f16, largest_f16};

Interval hull(Interval a, Interval b) { return {std::min(a.low, b.low), std::max(a.high, b.high)}; }

Interval sum(Interval a, Interval b) {
  return a.is_finite() && b.is_finite() ? Interval{a.low + b.low, a.high + b.high} : Interval{};
}

Interval product(Interval a, Interval b) {
  if (!a.is_finite() || !b.is_finite()) return {};
  const auto [low, high] = std::minmax({a.low * b.low, a.low * b.high, a.high * b.low, a.high * b.high});
  return {low, high};
}

Interval result_of(ScalarOp op, const std::array<Interval, 3>& operands) {
  const auto& [a, b, c] = operands;
  switch (op) {
    case ScalarOp::cast: return a;
    case ScalarOp::sigmoid: return {0, 1};
    case ScalarOp::tanh:
    case ScalarOp::erf: return {-1, 1};
    case ScalarOp::min: return {std::min(a.low, b.low), std::min(a.high, b.high)};
    case ScalarOp::max: return {std::max(a.low, b.low), std::max(a.high, b.high)};
    case ScalarOp::add: return sum(a, b);
    case ScalarOp::mul: return product(a, b);
    case ScalarOp::fma: return sum(product(a, b), c);
    case ScalarOp::select: return hull(b, c);
    default: return {};
  }
}

/// Whether a step is a max pool's padding with the lowest float, which is never the maximum.
bool pads_a_pool(const LoopNest& nest, const Step& step) {
  if (nest.inner_loops == 0 || step.action != decltype(Step::action)(ScalarOp::select)) return false;
  const auto* fill = std::get_if<Literal>(&nest.steps[step.operands[2]].action);
  return std::holds_alternative<step::Inside>(nest.steps[step.operands[0]].action) && fill != nullptr &&
         fill->real <= std::numeric_limits<float>::lowest();
}

/// Bounds on a nest's result, given the bounds `stored` on each buffer.
Interval result_of(const LoopNest& nest, const std::vector<std::optional<Interval>>& stored) {
  std::vector<Interval> found;
  for (const Step& step : nest.steps) {
    std::array<Interval, 3> operands;
    std::ranges::transform(step.operands, operands.begin(), [&](int operand) { return found[operand]; });
    const Interval interval = std::visit(
        Overloaded{
            [](const Literal& x) {
              return std::isnan(x.real) ? Interval{} : Interval{x.real, x.real};
            },
            [&](ScalarOp op) { return pads_a_pool(nest, step) ? operands[1] : result_of(op, operands); },
            [&](const step::Load& load) {
              return hull(stored[load.from.buffer].value_or(Interval{}), {0, 0});
            },
            [&](const step::Reduce& reduce) { return reduce.function == ReduceOp::max ? operands[0] : Interval{}; },
            [](const auto& /*sum or test*/) { return Interval{}; }},
        step.action);
    // What the model itself keeps in f16 is not rounded again.
    found.push_back(step.dtype == DType::f16 ? all_of_f16 : step.dtype == DType::f32 ? interval : Interval{});
  }
  return found.back();
}

/// For each buffer, the f16 products that have it for an operand.
std::vector<std::vector<std::string>> f16_readers(const Plan& plan) {
  std::vector<std::vector<std::string>> readers(plan.buffers.size());
  for (const Kernel& kernel : plan.kernels) {
    if (float_arithmetic(kernel) != Arithmetic::f16) continue;
    const std::string layer = kernel.origins.empty() ? "" : kernel.origins.front();
    for (const int buffer : operand_buffers(kernel)) {
      if (readers[buffer].empty() || readers[buffer].back() != layer) readers[buffer].push_back(layer);
    }
  }
  return readers;
}

}  // namespace

Plan with_overflow_checks(Plan plan, const std::vector<bool>& narrow) {
  const std::vector<std::vector<std::string>> readers = f16_readers(plan);
  std::vector<std::optional<Interval>> stored(plan.buffers.size());
  for (Kernel& kernel : plan.kernels) {
    const int written = buffer_written(kernel);
    LoopNest* nest = nest_of(kernel);
    Interval result = nest != nullptr ? result_of(*nest, stored) : Interval{};
    // An operand that stays f32 for another reader is rounded as the product loads it.
    const bool is_rounded = narrow[written] || !readers[written].empty();
    if (nest != nullptr && is_rounded && !result.fits_f16()) {
      nest->overflow_check = static_cast<int>(plan.checks.size());
      Check& check = plan.checks.emplace_back(Check{readers[written]});
      if (check.layers.empty() && !kernel.origins.empty()) check.layers = {kernel.origins.front()};
      result = all_of_f16;  // This holds for every sample that passes the check.
    }
    stored[written] = hull(result, stored[written].value_or(result));
  }
  return plan;
}

}  // namespace anybatch
