#pragma once

#include "onnx/linked_model.hpp"

// What linking does to the main graph once its names are resolved, in this order.
namespace anybatch::onnx {

/// Makes the named tensors the outputs, and drops the nodes and inputs that they do not need.
void cut_to_outputs(LinkedModel& linked, const std::vector<std::string>& names);

/// Lists all the operators and attributes that are not supported, and the ways round them.
void refuse_what_is_missing(const LinkedModel& linked);

/// A graph does not know which of its tensors have narrow types. This follows them, and writes the type into the
/// attributes of each node that converts to the type of an operand.
void settle_narrow_types(LinkedModel& linked);

/// Gives each random node, as the input `key_input`, a hash of the seed, the node's name and the sample's inputs.
void add_random_keys(LinkedModel& linked);
constexpr int key_input = 3;

/// In a large model, sets the attribute "is_mapped" on the Constants whose weights are to be lazy.
void mark_mapped_weights(LinkedModel& linked);

/// A node that the linker makes, whose inputs are all given.
Node plain_node(std::string_view type, const std::string& name, const std::vector<Slot>& inputs, Slot output);

/// Replaces each of the node's bodies by a copy that `edit` has changed.
template <class Edit>
void edit_bodies(Node& node, const Edit& edit) {
  for (auto& [name, body] : node.bodies) {
    auto copy = std::make_shared<Block>(*body);
    edit(*copy);
    body = std::move(copy);
  }
}

}  // namespace anybatch::onnx
