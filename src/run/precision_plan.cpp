#include "run/precision_plan.hpp"

namespace anybatch::engine {
namespace {

Arithmetic float_arithmetic(Precision precision) {
  if (precision == Precision::fp32) return Arithmetic::f32;
  return precision == Precision::tf32 ? Arithmetic::tf32 : Arithmetic::f16;
}

}  // namespace

Precision PrecisionPlan::precision_of(const std::string& node) const {
  const auto found = layers.find(node);
  return found == layers.end() ? precision : found->second;
}

Planner planner_for(PrecisionPlan precisions, Watch watch, PassObserver observe) {
  return [precisions = std::move(precisions), watch = std::move(watch), observe = std::move(observe)](
             const Graph& lowered, const Target& target) {
    Graph graph = simplify(lowered, observe);
    if (!precisions.calibration.ranges.empty()) {
      const auto is_int8 = [&](const std::string& node) { return precisions.precision_of(node) == Precision::int8; };
      graph = quantize(graph, precisions.calibration, is_int8);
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
