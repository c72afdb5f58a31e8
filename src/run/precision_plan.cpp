#include "run/precision_plan.hpp"

#include <algorithm>
#include <ranges>

namespace anybatch::engine {
namespace {

Arithmetic float_arithmetic(Precision precision) {
  if (precision == Precision::fp32) return Arithmetic::f32;
  if (precision == Precision::bf16) return Arithmetic::bf16;
  return precision == Precision::tf32 ? Arithmetic::tf32 : Arithmetic::f16;
}

}  // namespace

Precision PrecisionPlan::precision_of(const std::string& node) const {
  const auto found = layers.find(node);
  return found == layers.end() ? precision : found->second;
}

bool PrecisionPlan::uses(Precision wanted) const {
  return precision == wanted || std::ranges::count(std::views::values(layers), wanted) > 0;
}

std::string PrecisionPlan::rounding_of(const LayerInfo& layer) const {
  if (layer.nodes.empty()) return layer.precision;
  const Precision wanted = precision_of(layer.nodes.front());
  const bool is_fp8 = wanted == Precision::fp8 && layer.precision == "fp16" && layer.operation.starts_with("conv") &&
                      !calibration.ranges.empty();
  const bool is_bf16 = wanted == Precision::bf16 && layer.precision == "tf32";
  return is_fp8 ? "fp8" : is_bf16 ? "bf16" : layer.precision;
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
    const auto arithmetic = [&](const std::string& node) { return float_arithmetic(precisions.precision_of(node)); };
    planned.plan = make_plan(graph, arithmetic, target, observe);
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
