#include <algorithm>
#include <set>

#include "onnx/link/steps.hpp"
#include "onnx/narrow_types.hpp"
#include "onnx/refusals.hpp"

namespace anybatch::onnx {
namespace {

using Types = std::set<std::string_view>;

template <class T>
const T* attribute_of(const Node& node, std::string_view name) {
  const auto found = node.attributes.find(name);
  return found != node.attributes.end() ? std::get_if<T>(&found->second->value) : nullptr;
}

/// Knows the TensorProto.DataType of each slot that has a narrow one.
class NarrowTensors {
 public:
  void set(Slot slot, int64_t code) {
    if (slot != no_slot && narrow_type(code) != nullptr) codes_[slot] = code;
  }

  void follow(Block& block) {
    for (Node& node : block.nodes) {
      edit_bodies(node, [&](Block& body) {
        follow(body);
        refuse_any(body.outputs, node);
      });
      const int64_t code = settle(node);
      for (const Slot slot : node.outputs) set(slot, code);
      if (!node.callable && node.outputs.size() > 1) {  // These also give their scales.
        if (node.type == "TRT_FP4DynamicQuantize") set(node.outputs[1], float8_e4m3);
        if (node.type == "TRT_MXFP8DynamicQuantize") set(node.outputs[1], float8_e8m0);
      }
    }
  }

 private:
  int64_t of_input(const Node& node, std::size_t i) const {
    return i < node.inputs.size() && codes_.contains(node.inputs[i]) ? codes_.at(node.inputs[i]) : 0;
  }

  /// The type in the attribute, which a narrow type of the given input becomes first.
  int64_t target_of(Node& node, const std::string& attribute, int64_t from_input) const {
    if (from_input != 0)
      node.attributes[attribute] = std::make_shared<const AttributeProto>(AttributeProto{from_input});
    const auto* code = attribute_of<int64_t>(node, attribute);
    return code != nullptr ? *code : 0;
  }

  /// The type of the node's results, if that may be a narrow one.
  int64_t settle(Node& node) const {
    static const Types moves{"Concat", "Expand", "Flatten", "Gather", "Identity",  "Reshape",
                             "Slice",  "Split",  "Squeeze", "Tile",   "Transpose", "Unsqueeze"};
    static const Types reads_values{"IsInf", "IsNaN", "MatMulBlockQuantizedFp8Weight",
                                    "Shape", "Size",  "TRT_FP8DequantizeLinear"};
    static const Types dequantizes{"DequantizeLinear", "GatherBlockQuantized", "TRT_MXFP8DequantizeLinear"};
    if (node.callable || reads_values.contains(node.type)) return 0;
    if (moves.contains(node.type)) return of_input(node, 0);
    if (node.type == "Cast") return target_of(node, "to", 0);
    if (node.type == "CastLike") return target_of(node, "to", of_input(node, 1));
    if (node.type == "QuantizeLinear") return target_of(node, "output_dtype", of_input(node, 2));
    if (node.type == "TRT_FP4DynamicQuantize") return float4_e2m1;
    if (node.type == "TRT_MXFP8DynamicQuantize") return float8_e4m3;
    if (dequantizes.contains(node.type)) {
      target_of(node, "data_type", of_input(node, 0));
      return 0;
    }
    refuse_any(node.inputs, node);
    const auto* value = attribute_of<TensorProto>(node, "value");
    return value != nullptr ? value->type_code : 0;
  }

  void refuse_any(const std::vector<Slot>& slots, const Node& node) const {
    for (const Slot slot : slots) {
      if (!codes_.contains(slot)) continue;
      throw Error(ErrorKind::unsupported,
                  fmt::format("node '{}' ({}): the element type {} is not supported here", node.name, node.type,
                              name_of_code(codes_.at(slot))),
                  "put a Cast or a DequantizeLinear before it");
    }
  }

  std::unordered_map<Slot, int64_t> codes_;
};

}  // namespace

void settle_narrow_types(LinkedModel& linked) {
  NarrowTensors tensors;
  for (const ValueInfoProto& input : linked.main.declared_inputs) {
    if (linked.named.contains(input.name)) tensors.set(linked.named.at(input.name), input.type_code);
  }
  tensors.follow(linked.main);
}

}  // namespace anybatch::onnx
