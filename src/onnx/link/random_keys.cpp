#include <algorithm>
#include <set>

#include "base/hash.hpp"
#include "onnx/link/steps.hpp"
#include "onnx/operators.hpp"
#include "onnx/refusals.hpp"

namespace anybatch::onnx {
namespace {

class KeyWriter {
 public:
  explicit KeyWriter(LinkedModel& linked) : linked_(linked) { find_true_constants(linked.main); }

  /// Starts the block with a node that hashes `sources`, if anything in it needs the hash.
  void add_keys(Block& block, const std::vector<Slot>& sources, const std::string& name) {
    if (!draws(block)) return;
    linked_.is_random = true;
    const std::vector<Node> nodes = std::exchange(block.nodes, {});
    const Slot key = add_hash(block, sources, name, linked_.options.seed);
    for (Node node : nodes) {
      if (is_random(node)) {
        if (std::ssize(node.inputs) > key_input) throw invalid("node '{}' has too many inputs", node.name);
        node.inputs.resize(key_input, no_slot);
        node.inputs.push_back(add_hash(block, {key}, node.name, hash_of(node.name)));
        node.reads.push_back(node.inputs.back());
      } else if (draws(node)) {
        edit_bodies(node, [&](Block& body) { add_keys(body, body_sources(node, body, key), node.name); });
        node.reads.push_back(key);
      }
      block.nodes.push_back(std::move(node));
    }
  }

 private:
  /// Each trip of a loop draws anew.
  static std::vector<Slot> body_sources(const Node& node, const Block& body, Slot key) {
    if (node.type == "If") return {key};
    if (node.type == "Loop" && !body.inputs.empty()) return {key, body.inputs.front()};
    throw unsupported("node '{}' ({}): a random operator in its body is not supported", node.name, node.type);
  }

  Slot add_hash(Block& block, const std::vector<Slot>& sources, const std::string& name, std::uint64_t salt) {
    const auto slot = static_cast<Slot>(linked_.slots.size());
    linked_.slots.push_back({fmt::format("{}/key_{}", name, slot)});
    Node& node = block.nodes.emplace_back(plain_node("Hash", linked_.slots.back().name, sources, slot));
    node.op = &hash_operator();
    node.attributes["salt"] = std::make_shared<const AttributeProto>(AttributeProto{static_cast<int64_t>(salt)});
    return slot;
  }

  /// A Dropout is in most models only to be switched off.
  bool is_random(const Node& node) const {
    if (!node.op->is(Trait::random)) return false;
    return node.type != "Dropout" || (node.inputs.size() > 2 && true_constants_.contains(node.inputs[2]));
  }
  bool draws(const Node& node) const {
    return is_random(node) || std::ranges::any_of(node.bodies, [&](const auto& body) { return draws(*body.second); });
  }
  bool draws(const Block& block) const {
    return std::ranges::any_of(block.nodes, [&](const Node& node) { return draws(node); });
  }

  void find_true_constants(const Block& block) {
    constexpr int64_t boolean_code = 9;
    for (const Node& node : block.nodes) {
      for (const auto& [name, body] : node.bodies) find_true_constants(*body);
      if (node.type != "Constant" || !node.attributes.contains("value")) continue;
      const auto* tensor = std::get_if<TensorProto>(&node.attributes.at("value")->value);
      if (tensor == nullptr || tensor->type_code != boolean_code || tensor->data.view != "\1") continue;
      true_constants_.insert(node.outputs.begin(), node.outputs.end());
    }
    true_constants_.erase(no_slot);
  }

  LinkedModel& linked_;
  std::set<Slot> true_constants_;
};

}  // namespace

void add_random_keys(LinkedModel& linked) {
  KeyWriter(linked).add_keys(linked.main, linked.options.is_quiet ? std::vector<Slot>() : linked.main.inputs, "inputs");
}

}  // namespace anybatch::onnx
