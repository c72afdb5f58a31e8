#include <algorithm>
#include <array>

#include "onnx/link/steps.hpp"

namespace anybatch::onnx {
namespace {

/// Null unless the node is a Constant that holds a matrix or filters of floats.
const TensorProto* weights_of(const Node& node) {
  constexpr int64_t fewest = 1024;
  constexpr std::array<int64_t, 3> float_codes{1, 10, 16};  // ONNX's for f32, f16 and bf16.
  const auto value = node.attributes.find("value");
  if (node.type != "Constant" || value == node.attributes.end()) return nullptr;
  const auto* tensor = std::get_if<TensorProto>(&value->second->value);
  const bool are_weights = tensor != nullptr && tensor->shape.size() > 1 && element_count(tensor->shape) >= fewest &&
                           std::ranges::count(float_codes, tensor->type_code) > 0;
  return are_weights ? tensor : nullptr;
}

/// Whether they are filters that Winograd's method may take.
bool are_3x3(const TensorProto& weights) {
  return weights.shape.size() >= 4 && std::ranges::count(weights.shape, 3) >= 2;
}

int64_t weights_in_3x3_filters(const Block& block) {
  int64_t count = 0;
  for (const Node& node : block.nodes) {
    const TensorProto* weights = weights_of(node);
    if (weights != nullptr && are_3x3(*weights)) count += element_count(weights->shape);
    for (const auto& [name, body] : node.bodies) count += weights_in_3x3_filters(*body);
  }
  return count;
}

void mark(Block& block, bool with_3x3) {
  for (Node& node : block.nodes) {
    const TensorProto* weights = weights_of(node);
    if (weights != nullptr && (with_3x3 || !are_3x3(*weights)))
      node.attributes["is_mapped"] = std::make_shared<const AttributeProto>(AttributeProto{int64_t{1}});
    edit_bodies(node, [&](Block& body) { mark(body, with_3x3); });
  }
}

}  // namespace

void mark_mapped_weights(LinkedModel& linked) {
  if (linked.files.size() < large_file) return;
  // Filters are faster if they are transformed ahead of time, which they are if the model then grows by less than half.
  constexpr double added_bytes_per_weight = 16;
  const double growth = added_bytes_per_weight * static_cast<double>(weights_in_3x3_filters(linked.main)) /
                        static_cast<double>(linked.files.size());
  mark(linked.main, growth > 0.45);
}

}  // namespace anybatch::onnx
