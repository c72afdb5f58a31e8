#include "calibration/nodes.hpp"

#include <algorithm>
#include <deque>
#include <ranges>
#include <set>

#include "base/error.hpp"
#include "base/text.hpp"
#include "onnx/operators.hpp"

namespace anybatch::engine {
namespace {

using Node = onnx::NodeOutline;
using Names = std::set<std::string>;
using Words = std::initializer_list<std::string_view>;

bool is_one_of(const Node& node, Words types) { return std::ranges::count(types, node.type) > 0; }

bool any_in(const std::vector<std::string>& names, const Names& set) {
  return std::ranges::any_of(names, [&](const std::string& name) { return set.contains(name); });
}

/// `*` stands for any text. Nothing else is special, because node names hold brackets, dots and slashes.
bool matches(std::string_view pattern, std::string_view name) {
  std::size_t star = pattern.find('*');
  if (star == std::string_view::npos) return pattern == name;
  if (!name.starts_with(pattern.substr(0, star))) return false;
  for (std::size_t used = star;;) {
    pattern.remove_prefix(star + 1);
    star = pattern.find('*');
    if (star == std::string_view::npos) return name.substr(used).ends_with(pattern);
    used = name.find(pattern.substr(0, star), used);
    if (used == std::string_view::npos) return false;
    used += star;
  }
}

/// The inputs of the Concat that makes `name`, looking through reshapes and transposes.
std::vector<std::string> parts_of(const std::string& name, const std::map<std::string, const Node*>& producers) {
  auto producer = producers.find(name);
  while (producer != producers.end() &&
         is_one_of(*producer->second, {"Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity"})) {
    producer = producers.find(producer->second->inputs.at(0));
  }
  const bool joins = producer != producers.end() && is_one_of(*producer->second, {"Concat"});
  return joins ? producer->second->inputs : std::vector<std::string>();
}

void add_layers_within(const onnx::Node& node, std::vector<std::string>& names) {
  for (const auto& [attribute, body] : node.bodies) {
    for (const onnx::Node& inner : body->nodes) {
      if (inner.op->is(onnx::Trait::multiplies)) names.push_back(inner.name);
      add_layers_within(inner, names);
    }
  }
}

/// For each node of the main graph, the convolutions and products in its bodies.
std::map<std::string, std::vector<std::string>> inner_layers(const onnx::Model& model) {
  std::map<std::string, std::vector<std::string>> layers;
  for (const onnx::Node& node : model.linked()->main.nodes) add_layers_within(node, layers[node.name]);
  return layers;
}

}  // namespace

bool is_quantized(const onnx::Model& model) { return std::ranges::any_of(model.outline(), &Node::is_quantized); }

std::map<std::string, Precision> pinned_layers(const onnx::Model& model, const Options& options) {
  std::vector<Node> layers = model.outline();
  std::erase_if(layers, std::not_fn(&Node::multiplies));
  const auto inner = inner_layers(model);
  std::map<std::string, Precision> pins;
  for (const auto& pin : options.layer_precision) {
    const auto fits = [&](const std::string& name) { return matches(pin.first, name); };
    bool used = false;
    for (const Node& node : layers) {
      const bool fits_whole = fits(node.origin) || std::ranges::any_of(node.outputs, fits);
      if (fits_whole) pins[node.origin] = pin.second;
      used |= fits_whole;
      for (const std::string& layer : inner.at(node.origin)) {
        if (fits_whole || fits(layer)) pins[layer] = pin.second;
        used |= fits(layer);
      }
    }
    if (used) continue;
    throw Error(ErrorKind::bad_option,
                fmt::format("layer_precision: '{}' matches no convolution or matrix product", pin.first),
                "only those have a precision to choose; the model's are " + quoted_list(layers, &Node::origin));
  }
  return pins;
}

Names tensors_feeding(const onnx::Model& model, const std::function<bool(const std::string&)>& wanted) {
  const std::vector<Node> nodes = model.outline();
  Names feeding;
  for (const Node& node : std::views::reverse(nodes)) {
    const bool feeds = any_in(node.outputs, feeding) && !is_one_of(node, {"Shape", "Size"});
    if (feeds || (node.multiplies && wanted(node.origin))) feeding.insert(node.inputs.begin(), node.inputs.end());
  }
  return feeding;
}

Checkpoints checkpoints_of(const onnx::Model& model) {
  const std::vector<Node> nodes = model.outline();
  Names inexact;  // Their values depend on the precision.
  Names chosen;   // They depend on a choice among such values.
  std::map<std::string, const Node*> producers;
  std::deque<std::string> pending;
  for (const onnx::Declaration& output : model.outputs()) pending.push_back(output.name);
  for (const Node& node : nodes) {
    for (const std::string& output : node.outputs) producers[output] = &node;
    if (any_in(node.inputs, chosen) || (node.chooses && any_in(node.inputs, inexact))) {
      chosen.insert(node.outputs.begin(), node.outputs.end());
      pending.insert(pending.end(), node.inputs.begin(), node.inputs.end());
    } else if (node.multiplies || (any_in(node.inputs, inexact) && !is_one_of(node, {"Shape", "Size"}))) {
      inexact.insert(node.outputs.begin(), node.outputs.end());
    }
    inexact.erase("");
    chosen.erase("");
  }

  const auto inner = inner_layers(model);
  Checkpoints found;
  Names checked;
  for (; !pending.empty(); pending.pop_front()) {
    const std::string& name = pending.front();
    if (!inexact.contains(name) || !checked.insert(name).second) continue;
    found.tensors.push_back(name);
    for (const std::string& part : parts_of(name, producers)) {
      found.parts.emplace_back(name, part);
      pending.push_back(part);
    }
  }
  for (const Node& node : std::views::reverse(nodes)) {
    if (any_in(node.outputs, checked)) {
      checked.insert(node.inputs.begin(), node.inputs.end());
    } else if (node.multiplies) {
      found.unchecked_layers.push_back(node.origin);
      std::ranges::copy(inner.at(node.origin), std::back_inserter(found.unchecked_layers));
    }
  }
  return found;
}

}  // namespace anybatch::engine
