#include <fmt/format.h>

#include <algorithm>

#include "base/error.hpp"
#include "base/text.hpp"
#include "onnx/link/steps.hpp"
#include "onnx/operators.hpp"

namespace anybatch::onnx {
namespace {

/// Such as "x0, x1".
std::string numbered(std::string_view stem, std::size_t count) {
  std::string list;
  for (std::size_t i = 0; i < count; ++i) list += fmt::format("{}{}{}", i == 0 ? "" : ", ", stem, i);
  return list;
}

std::string how_to_define(const Node& node) {
  std::string attributes;
  for (const auto& [name, value] : node.attributes) attributes += (attributes.empty() ? "" : ", ") + name;
  const std::string inputs = numbered("x", node.inputs.size());
  return fmt::format(
      "define {0} with the option operators, as an ONNX function (from onnx.parser.parse_function, or in a file):\n"
      "      <domain: \"{1}\", opset_import: [\"\" : {2}]>\n"
      "      {0} {3}({4}) => ({5}) {{ y0 = ... }}\n"
      "    or, in Python, as a function of arrays: operators={{\"{0}\": lambda {4}{6}: ...}}",
      node.type, node.domain, node.opset, attributes.empty() ? "" : "<" + attributes + "> ", inputs,
      numbered("y", node.outputs.size()), (inputs.empty() || attributes.empty() ? "" : ", ") + attributes);
}

class Missing {
 public:
  /// Whether the node, or one in its bodies, lacks something.
  bool note(const Node& node) {
    const std::size_t before = count_;
    const std::string name =
        node.domain.empty() ? node.type : fmt::format("{} of the domain {}", node.type, node.domain);
    if (node.op == nullptr) {
      add("the operator " + name, node);
      // Nothing that a user can define takes the strings, maps and trees of those operators.
      if (first_unknown_ == nullptr && node.domain != "ai.onnx.ml") first_unknown_ = &node;
    }
    for (const auto& [attribute, value] : node.attributes) {
      // Names that begin with two underscores are, by ONNX's rules, notes that tools leave for themselves.
      if (node.op == nullptr || node.callable || node.op->takes(attribute) || attribute.starts_with("__")) continue;
      add(fmt::format("the attribute '{}' of {}", attribute, name), node);
    }
    for (const auto& [attribute, body] : node.bodies) {
      for (const Node& inner : body->nodes) note(inner);
    }
    return count_ > before;
  }

  bool empty() const { return count_ == 0; }

  /// `last_tensors` are where the model could be cut.
  Error refusal(const std::vector<std::string>& last_tensors) const {
    constexpr std::size_t shown = 3;
    std::string list;
    for (const auto& [what, nodes] : nodes_) {
      list +=
          fmt::format("\n  {}, in node {}", what, quoted_list(std::span(nodes).first(std::min(nodes.size(), shown))));
      if (nodes.size() > shown) list += fmt::format(" and {} more", nodes.size() - shown);
    }
    std::string hint = last_tensors.empty()
                           ? "export it without these, or set outputs to tensors that do not need them"
                           : "export it without these, or cut it by setting outputs to " + quoted_list(last_tensors);
    hint += "; docs/operators.md lists what is supported";
    if (first_unknown_ != nullptr) hint += ".\n    Or " + how_to_define(*first_unknown_);
    return {ErrorKind::unsupported, "the model needs what is not supported:" + list, hint};
  }

 private:
  void add(const std::string& what, const Node& node) {
    nodes_[what].push_back(node.name);
    ++count_;
  }

  std::map<std::string, std::vector<std::string>> nodes_;
  std::size_t count_ = 0;
  const Node* first_unknown_ = nullptr;
};

}  // namespace

void refuse_what_is_missing(const LinkedModel& linked) {
  enum class State : std::uint8_t { constant, input, computed, out_of_reach };
  std::vector<State> states(linked.slots.size(), State::constant);
  for (const Slot slot : linked.main.inputs) states[slot] = State::input;
  std::vector<std::string> last_tensors;
  const auto offer = [&](Slot slot) {
    if (states[slot] != State::computed) return;
    const std::string& name = linked.slots[slot].name;
    if (std::ranges::count(last_tensors, name) == 0) last_tensors.push_back(name);
  };
  Missing missing;
  for (const Node& node : linked.main.nodes) {
    State state = State::constant;
    for (const Slot slot : node.reads) state = std::max(state, states[slot]);
    if (missing.note(node)) {
      std::ranges::for_each(node.reads, offer);
      state = State::out_of_reach;
    }
    for (const Slot slot : node.outputs) {
      if (slot != no_slot) states[slot] = state == State::input ? State::computed : state;
    }
  }
  if (missing.empty()) return;
  std::ranges::for_each(linked.main.outputs, offer);
  throw missing.refusal(last_tensors);
}

}  // namespace anybatch::onnx
