#include "run/precision_plan.hpp"

#include <algorithm>
#include <ranges>

namespace anybatch::engine {
namespace {

Arithmetic arithmetic_for(Precision precision) {
  if (precision == Precision::fp32) return Arithmetic::f32;
  if (precision == Precision::bf16) return Arithmetic::bf16;
  return precision == Precision::tf32 ? Arithmetic::tf32 : Arithmetic::f16;
}

/// Names the format that each product's operands were rounded to, where the plan multiplies in another.
void note_imitations(const PrecisionPlan& precisions, Plan& plan) {
  for (Kernel& kernel : plan.kernels) {
    if (kernel.origins.empty()) continue;
    const Precision wanted = precisions.precision_of(kernel.origins.front());
    const std::optional<Arithmetic> used = float_arithmetic(kernel);
    const auto* conv = std::get_if<kernel::Conv>(&kernel.work);
    const bool is_fp8 = wanted == Precision::fp8 && used == Arithmetic::f16 && conv != nullptr &&
                        conv->geometry.groups == 1 && conv->weights.dtype() == DType::f32 &&
                        !precisions.calibration.ranges.empty();
    if (is_fp8 || (wanted == Precision::bf16 && used == Arithmetic::tf32)) kernel.imitates = to_string(wanted);
  }
}

}  // namespace

Precision PrecisionPlan::precision_of(const std::string& node) const {
  const auto found = layers.find(node);
  return found == layers.end() ? precision : found->second;
}

bool PrecisionPlan::uses(Precision wanted) const {
  return precision == wanted || std::ranges::count(std::views::values(layers), wanted) > 0;
}

Planner planner_for(PrecisionPlan precisions, Watch watch, PassObserver observe) {
  return [precisions = std::move(precisions), watch = std::move(watch), observe = std::move(observe)](
             const Graph& lowered, const Target& target) {
    Graph graph = simplify(lowered, observe);
    if (!precisions.calibration.ranges.empty()) {
      const auto layers_in = [&](Precision wanted) {
        return [&, wanted](const std::string& node) { return precisions.precision_of(node) == wanted; };
      };
      if (precisions.uses(Precision::fp8))
        graph = round_to_fp8(graph, precisions.calibration, layers_in(Precision::fp8));
      graph = quantize(graph, precisions.calibration, layers_in(Precision::int8));
      if (observe) observe("quantize", to_string(graph));
    }
    StagePlan planned;
    for (const auto& [name, value] : watch ? watch(graph) : NamedValues()) {
      graph.outputs.push_back(value);
      planned.watched.emplace_back(name, value.type());
    }
    const auto arithmetic = [&](const std::string& node) { return arithmetic_for(precisions.precision_of(node)); };
    planned.plan = make_plan(graph, arithmetic, target, observe);
    note_imitations(precisions, planned.plan);
    for (std::size_t i = 0; i < lowered.inputs.size(); ++i) {
      const auto found = precisions.calibration.input_limits.find(lowered.inputs[i].name());
      if (found == precisions.calibration.input_limits.end()) continue;
      const auto& [name, limits] = *found;
      planned.plan.checks.push_back({.outlier = {{name, planned.plan.inputs[i], limits.lowest, limits.highest}}});
    }
    return planned;
  };
}

}  // namespace anybatch::engine
