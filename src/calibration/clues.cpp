#include "calibration/clues.hpp"

#include <algorithm>
#include <cctype>
#include <ranges>

#include "base/rows.hpp"
#include "onnx/linked_model.hpp"

namespace anybatch::engine {
namespace {

using onnx::Node;
using onnx::Slot;
using quant::Clues;
using Holds = Clues::Holds;
using Words = std::initializer_list<std::string_view>;

bool is_one_of(const Node& node, Words types) { return std::ranges::count(types, node.type) > 0; }

template <class T>
T attribute(const Node& node, std::string_view name, const T& otherwise) {
  const auto found = node.attributes.find(name);
  const T* value = found == node.attributes.end() ? nullptr : std::get_if<T>(&found->second->value);
  return value != nullptr ? *value : otherwise;
}

/// Whether a Transpose takes channels from the front to the back, or the other way.
bool moves_last_axis(const Node& transpose) {
  const auto order = attribute<std::vector<int64_t>>(transpose, "perm", {});
  return order.empty() || order.back() != std::ssize(order) - 1;
}

/// The clues for a node's result, given those of its first operand that is not a constant.
Clues clues_after(const Node& node, Clues clues, bool others_are_fixed) {
  if (is_one_of(node, {"Conv", "ConvTranspose"})) return {.holds = Holds::products, .channels_first = true};
  if (is_one_of(node, {"Gemm", "MatMul", "Einsum"})) return {.holds = Holds::products};
  if (is_one_of(node, {"Softmax", "LogSoftmax"})) {
    const auto axis = static_cast<int>(attribute<int64_t>(node, "axis", -1));
    return {Holds::scores, axis, axis == 1 && clues.channels_first};
  }
  if (node.type == "Transpose" && moves_last_axis(node)) clues.channels_first = !clues.channels_first;
  if (is_one_of(node, {"Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Gather"})) {
    clues.axis.reset();
  } else if (node.type == "Sigmoid") {
    clues.holds = Holds::sigmoids;
  } else if (is_one_of(node, {"Add", "Sub", "Mul", "Div"})) {
    // Logits stay logits under a bias, a temperature or a skip connection. Arithmetic on sigmoids usually decodes
    // coordinates.
    if (clues.holds != Holds::products || (!others_are_fixed && node.type != "Add")) clues.holds = Holds::unknown;
  } else if (!is_one_of(node, {"Identity", "Cast", "Dropout", "Slice", "Split", "Resize", "Upsample", "Relu",
                               "BatchNormalization", "GlobalAveragePool", "AveragePool", "ReduceMean"})) {
    clues.holds = Holds::unknown;
  }
  return clues;
}

Clues clues_of_nodes(const onnx::LinkedModel& linked, Slot wanted) {
  std::vector<Clues> clues(linked.slots.size());
  for (const Node& node : linked.main.nodes) {
    std::vector<Slot> varying = node.reads;
    std::erase_if(varying, [&](Slot slot) { return slot == onnx::no_slot || linked.slots[slot].fixed; });
    if (varying.empty()) continue;
    if (is_one_of(node, {"ArgMax", "Hardmax"}) && varying.front() == wanted) {
      const int64_t usual = node.type == "ArgMax" ? 0 : -1;
      return {Holds::scores, static_cast<int>(attribute(node, "axis", usual))};
    }
    const Clues result = clues_after(node, clues[varying.front()], varying.size() == 1);
    for (const Slot slot : node.outputs) {
      if (slot != onnx::no_slot) clues[slot] = result;
    }
  }
  return clues[wanted];
}

std::optional<Holds> named_as(std::string name) {
  for (char& letter : name) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  const auto has = [&](Words words) {
    return std::ranges::any_of(words, [&](std::string_view word) { return name.find(word) != std::string::npos; });
  };
  if (has({"logit", "score", "prob"})) return Holds::scores;
  if (has({"embed", "feat", "hidden", "latent"})) return Holds::features;
  if (has({"box"})) return Holds::boxes;
  return std::nullopt;
}

}  // namespace

quant::Fidelity fidelity_for(const onnx::Model& model, const std::string& name, std::vector<Tensor> references) {
  const onnx::LinkedModel& linked = *model.linked();
  const auto slot = linked.named.find(name);
  Clues clues = slot == linked.named.end() ? Clues() : clues_of_nodes(linked, slot->second);
  // Only an output's name says what it holds. Exporters name other tensors after their modules.
  const bool is_output = std::ranges::count(model.outputs(), name, &onnx::Declaration::name) > 0;
  if (is_output && clues.holds != Holds::scores) clues.holds = named_as(name).value_or(clues.holds);
  for (Tensor& tensor : references) {
    if (tensor.dtype() == DType::f32) continue;
    const std::vector<float> values = as_floats(tensor);
    tensor = Tensor::copy_of(TensorView(std::span(values), tensor.shape()));
  }
  return {clues, references};
}

}  // namespace anybatch::engine
