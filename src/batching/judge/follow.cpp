#include "batching/judge/follow.hpp"

#include <algorithm>

#include "batching/judge/survey.hpp"
#include "onnx/operators.hpp"

namespace anybatch::engine {
namespace {

void add_nodes(const onnx::Block& block, const std::function<bool(const onnx::Node&)>& wanted,
               std::set<std::string>& names) {
  for (const onnx::Node& node : block.nodes) {
    if (wanted(node)) names.insert(node.name);
    for (const auto& [attribute, body] : node.bodies) add_nodes(*body, wanted, names);
  }
}

void add_broadcast_sizes(const Value& map, std::vector<int64_t>& sizes) {
  constexpr std::size_t most_sizes = 4;
  for (const Value& operand : map.operands()) {
    for (int axis = 0; operand.constant() == nullptr && axis < map.rank() && sizes.size() < most_sizes; ++axis) {
      const int64_t size = map.dim(axis);
      if (operand.dim(axis) != size && std::ranges::count(sizes, size) == 0) sizes.push_back(size);
    }
  }
}

}  // namespace

bool takes_rows(const BatchRule& rule, const InputRule& input) {
  return input.has_rows() && (!rule.symbolic || input.rows() < 0);
}

std::set<std::string> nodes_of_type(const onnx::Model& model, std::string_view type) {
  std::set<std::string> names;
  add_nodes(
      model.linked()->main, [&](const onnx::Node& node) { return node.type == type; }, names);
  return names;
}

std::set<std::string> dynamic_quantizers(const onnx::Model& model) {
  std::set<std::string> names;
  add_nodes(
      model.linked()->main, [](const onnx::Node& node) { return node.op->is(onnx::Trait::finds_scale); }, names);
  return names;
}

std::optional<Followed> follow_rows(const onnx::Model& model, const BatchRule& rule, Signature call, int64_t count,
                                    std::span<const std::size_t> on_trial) {
  std::vector<WalkStart> starts(call.size());
  for (std::size_t i = 0; i < call.size(); ++i) {
    if (!takes_rows(rule, rule.inputs[i])) continue;
    starts[i] = {rule.inputs[i].batch_axis.axis, std::ranges::count(on_trial, i) > 0};
    call[i].type.shape.at(rule.inputs[i].batch_axis.axis) = count;
  }
  const std::optional<onnx::Stage> stage = try_lowering(model, call);
  if (!stage) return std::nullopt;

  const Walk walk = follow_axis(stage->graph, starts, count, dynamic_quantizers(model));
  Followed followed{.axes_meet = walk.axes_meet, .shares_scale = walk.shares_scale};
  Rows later = Rows::lost;
  for (std::size_t i = 0; i < walk.outputs.size(); ++i) {
    if (i < stage->results.size()) {
      followed.outputs.push_back({stage->results[i], walk.outputs[i], stage->graph.outputs[i].shape()});
    } else {
      followed.handed_over = std::max(followed.handed_over, walk.outputs[i].rows);
      // A condition that depends on all rows counts as mixing at once, since a probe may never take its other branch.
      const Value& value = stage->graph.outputs[i];
      const bool is_condition = value.dtype() == DType::boolean && value.size() == 1;
      if (is_condition && walk.outputs[i].rows == Rows::mixed) later = Rows::mixed;
    }
  }
  for (const std::string& name : stage->later_results) {
    Followed::Output& output = followed.outputs.emplace_back(Followed::Output{name, {later}});
    if (stage->later_types.contains(name)) output.shape = stage->later_types.at(name).shape;
  }
  std::ranges::sort(followed.outputs, {}, &Followed::Output::name);
  for (const Value& value : topological_order(stage->graph)) {
    if (!value.is_constant()) followed.largest_value = std::max<int64_t>(followed.largest_value, value.size());
    if (value.as<op::Map>() != nullptr) add_broadcast_sizes(value, followed.broadcast_sizes);
  }
  return followed;
}

}  // namespace anybatch::engine
