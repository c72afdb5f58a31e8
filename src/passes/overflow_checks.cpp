// An overflow is caught where the value is rounded, since the next ReLU, tanh or ArgMax may hide it. Interval
// arithmetic spares the kernels whose results are bounded, such as those that end in ReLU6, a gate or a max pool.
#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "graph/bounds.hpp"
#include "passes/passes.hpp"

namespace anybatch {
namespace {

constexpr Bounds all_of_f16{-largest_f16, largest_f16};

Bounds sum(Bounds a, Bounds b) {
  return a.is_finite() && b.is_finite() ? Bounds{a.low + b.low, a.high + b.high} : Bounds{};
}

Bounds product(Bounds a, Bounds b) {
  if (!a.is_finite() || !b.is_finite()) return {};
  const auto [low, high] = std::minmax({a.low * b.low, a.low * b.high, a.high * b.low, a.high * b.high});
  return {low, high};
}

Bounds result_of(ScalarOp op, const std::array<Bounds, 3>& operands) {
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
    case ScalarOp::select: return either(b, c);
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
Bounds result_of(const LoopNest& nest, const std::vector<std::optional<Bounds>>& stored) {
  std::vector<Bounds> found;
  for (const Step& step : nest.steps) {
    std::array<Bounds, 3> operands;
    std::ranges::transform(step.operands, operands.begin(), [&](int operand) { return found[operand]; });
    const Bounds bounds = std::visit(
        Overloaded{
            [](const Literal& x) {
              return std::isnan(x.real) ? Bounds{} : Bounds{x.real, x.real};
            },
            [&](ScalarOp op) { return pads_a_pool(nest, step) ? operands[1] : result_of(op, operands); },
            [&](const step::Load& load) {
              return either(stored[load.from.buffer].value_or(Bounds{}), {0, 0});
            },
            [&](const step::Reduce& reduce) { return reduce.function == ReduceOp::max ? operands[0] : Bounds{}; },
            [](const auto& /*sum or test*/) { return Bounds{}; }},
        step.action);
    // What the model itself keeps in f16 is not rounded again.
    found.push_back(step.dtype == DType::f16 ? all_of_f16 : step.dtype == DType::f32 ? bounds : Bounds{});
  }
  return found.back();
}

/// For each buffer, the f16 products that have it for an operand.
std::vector<std::vector<std::string>> f16_readers(const Plan& plan) {
  std::vector<std::vector<std::string>> readers(plan.buffers.size());
  for (const Kernel& kernel : plan.kernels) {
    if (float_arithmetic(kernel) != Arithmetic::f16) continue;
    const std::string main = kernel.origins.empty() ? "" : kernel.origins.front();
    const auto* attention = std::get_if<kernel::Attention>(&kernel.work);
    for (const int buffer : operand_buffers(kernel)) {
      const auto note = [&](const std::string& layer) {
        if (std::ranges::count(readers[buffer], layer) == 0) readers[buffer].push_back(layer);
      };
      if (attention != nullptr && (buffer == attention->scores.a.buffer || buffer == attention->scores.b.buffer))
        note(attention->scores_origin);
      if (attention == nullptr || buffer == attention->mix.b.buffer) note(main);
    }
  }
  return readers;
}

}  // namespace

Plan with_overflow_checks(Plan plan, const std::vector<bool>& narrow) {
  const std::vector<std::vector<std::string>> readers = f16_readers(plan);
  std::vector<std::optional<Bounds>> stored(plan.buffers.size());
  for (Kernel& kernel : plan.kernels) {
    const int written = buffer_written(kernel);
    LoopNest* nest = nest_of(kernel);
    Bounds result = nest != nullptr ? result_of(*nest, stored) : Bounds{};
    // An operand that stays f32 for another reader is rounded as the product loads it.
    const bool is_rounded = narrow[written] || (!readers[written].empty() && is_float(plan.buffers[written].dtype));
    if (nest != nullptr && is_rounded && !result.within(-largest_f16, largest_f16)) {
      nest->overflow_check = static_cast<int>(plan.checks.size());
      Check& check = plan.checks.emplace_back(Check{readers[written]});
      if (check.layers.empty() && !kernel.origins.empty()) check.layers = {kernel.origins.front()};
      result = all_of_f16;  // This holds for every sample that passes the check.
    }
    stored[written] = either(result, stored[written].value_or(result));
  }
  return plan;
}

}  // namespace anybatch
