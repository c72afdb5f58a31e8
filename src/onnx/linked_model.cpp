#include "onnx/linked_model.hpp"

#include <algorithm>
#include <ranges>
#include <set>

#include "onnx/limits.hpp"
#include "onnx/link/steps.hpp"
#include "onnx/operators.hpp"
#include "onnx/refusals.hpp"

namespace anybatch::onnx {
namespace {

/// The names that a graph or a function's body can see.
struct Scope {
  const Scope* outer = nullptr;
  std::string prefix;                     ///< Keeps apart the names from different calls of a function.
  const Attributes* arguments = nullptr;  ///< Of the function call that this is within.
  int64_t opset = 0;
  int depth = 0;
  std::unordered_map<std::string, Slot> names;

  Slot find(const std::string& name) const {
    if (name.empty()) return no_slot;
    for (const Scope* scope = this; scope != nullptr; scope = scope->outer) {
      if (const auto found = scope->names.find(name); found != scope->names.end()) return found->second;
    }
    throw invalid("'{}' is read, but is no input, initializer or output of a node", name);
  }
};

/// A topological sort that otherwise keeps the given order. A constant comes just before its first reader, so that
/// weights are unpacked one at a time.
std::vector<Node> sorted(std::vector<Node> nodes) {
  enum class Mark : std::uint8_t { unseen, open, placed };
  std::unordered_map<Slot, std::size_t> producers;
  for (std::size_t i = 0; i < nodes.size(); ++i) {
    for (const Slot slot : nodes[i].outputs) producers[slot] = i;
  }
  std::vector<Mark> marks(nodes.size(), Mark::unseen);
  std::vector<Node> result;
  std::vector<std::pair<std::size_t, std::size_t>> path;  // A node, and how many of its reads are placed.
  const auto open = [&](std::size_t i) {
    if (marks[i] == Mark::open) throw invalid("node '{}' depends on its own output", nodes[i].name);
    if (marks[i] == Mark::placed) return;
    marks[i] = Mark::open;
    path.emplace_back(i, 0);
  };
  for (const bool constants_too : {false, true}) {
    for (std::size_t root = 0; root < nodes.size(); ++root) {
      if (marks[root] == Mark::unseen && (constants_too || !nodes[root].reads.empty())) open(root);
      while (!path.empty()) {
        const auto [i, done] = path.back();
        if (done == nodes[i].reads.size()) {
          marks[i] = Mark::placed;
          result.push_back(std::move(nodes[i]));
          path.pop_back();
          continue;
        }
        ++path.back().second;
        if (const auto found = producers.find(nodes[i].reads[done]); found != producers.end()) open(found->second);
      }
    }
  }
  return result;
}

/// Slots are numbered as they are declared, so those that a body takes from outside are the ones before `first_own`.
void add_captures(const Block& body, Slot first_own, std::vector<Slot>& reads) {
  const auto is_outer = [&](Slot slot) { return slot < first_own; };
  std::ranges::copy_if(body.outputs, std::back_inserter(reads), is_outer);
  for (const Node& node : body.nodes) std::ranges::copy_if(node.reads, std::back_inserter(reads), is_outer);
}

Attributes bound_attributes(const NodeProto& node, const Scope& scope) {
  Attributes attributes;
  for (const auto& [name, attribute] : node.attributes) {
    if (attribute->reference.empty()) {
      attributes[name] = attribute;
    } else if (scope.arguments != nullptr && scope.arguments->contains(attribute->reference)) {
      attributes[name] = scope.arguments->at(attribute->reference);
    }
  }
  return attributes;
}

/// The domain, the name and the overload.
using FunctionName = std::array<std::string, 3>;

class Linker {
 public:
  Linker(const ModelProto& model, LinkedModel& linked) : linked_(linked) {
    for (const FunctionProto& function : model.functions) {
      functions_[{function.domain, function.name, function.overload}] = &function;
    }
    for (const Bytes& file : linked.options.functions) {
      for (const FunctionProto& function : decode_functions(file)) {
        given_functions_[{function.domain, function.name, function.overload}] = function;
      }
    }
  }

  Block block(const GraphProto& graph, Scope& scope) {
    Block block{.declared_inputs = graph.inputs, .declared_outputs = graph.outputs};
    for (const TensorProto& tensor : graph.initializers) {
      if (scope.names.contains(tensor.name)) continue;  // Some converters write a shared weight twice.
      block.nodes.push_back(plain_node("Constant", tensor.name, {}, declare(tensor.name, scope)));
      block.nodes.back().attributes["value"] = std::make_shared<const AttributeProto>(AttributeProto{tensor});
    }
    const auto first_input = static_cast<Slot>(linked_.slots.size());
    for (const ValueInfoProto& input : graph.inputs) {
      const bool is_initializer = scope.names.contains(input.name) && scope.find(input.name) < first_input;
      if (!is_initializer) block.inputs.push_back(declare(input.name, scope));
    }
    declare_outputs(graph.nodes, scope, {});
    for (const NodeProto& node : graph.nodes) add(node, scope, block.nodes);
    for (const ValueInfoProto& output : graph.outputs) {
      require(!output.name.empty(), "an output of a graph has no name");
      block.outputs.push_back(scope.find(output.name));
    }
    block.nodes = sorted(std::move(block.nodes));
    return block;
  }

  const std::map<std::string, OperatorCallable>& callables_used() const { return callables_used_; }

 private:
  Slot declare(const std::string& name, Scope& scope) {
    const auto slot = static_cast<Slot>(linked_.slots.size());
    if (!scope.names.emplace(name, slot).second) throw invalid("'{}' is defined twice", name);
    linked_.slots.push_back({scope.prefix + name});
    return slot;
  }

  /// All at once, because nodes may come in any order. Those in `given` already have their slots.
  void declare_outputs(const std::vector<NodeProto>& nodes, Scope& scope, std::unordered_map<std::string, Slot> given) {
    if (scope.depth > max_depth) throw unsupported("subgraphs and functions nest past the limit of {}", max_depth);
    for (const NodeProto& node : nodes) {
      for (const std::string& name : node.outputs) {
        if (!name.empty() && !scope.names.insert(given.extract(name)).inserted) declare(name, scope);
      }
    }
  }

  std::string unique_name(const NodeProto& node, const Scope& scope) {
    std::string name = node.name.empty() ? fmt::format("{}_{}", node.type, count_) : scope.prefix + node.name;
    while (!node_names_.insert(name).second) name += fmt::format("_{}", count_);
    return name;
  }

  void add(const NodeProto& proto, const Scope& scope, std::vector<Node>& nodes) {
    if (count_ >= max_nodes) throw unsupported("the model passes the limit of {} nodes", max_nodes);
    const auto opset = static_cast<int>(scope.opset);
    Node node{unique_name(proto, scope), proto.type, find_operator(proto.domain, proto.type, opset), opset,
              bound_attributes(proto, scope)};
    node.domain = proto.domain;
    node.callable = callable_for(proto);
    // In the first opsets, any node may say which of its inputs can be overwritten.
    if (opset < 6) node.attributes.erase("consumed_inputs");
    ++count_;
    try {
      for (const std::string& name : proto.inputs) node.inputs.push_back(scope.find(name));
    } catch (const Error& error) {
      throw error.within(fmt::format("node '{}' ({})", node.name, node.type));
    }
    for (const std::string& name : proto.outputs) node.outputs.push_back(scope.find(name));

    if (node.callable) {
      node.op = &callable_operator();
    } else if (const FunctionProto* function = function_for(proto, node.op != nullptr)) {
      return inline_call(std::move(node), *function, scope, nodes);
    }
    std::ranges::copy_if(node.inputs, std::back_inserter(node.reads), [](Slot slot) { return slot != no_slot; });
    for (const auto& [name, attribute] : node.attributes) {
      const auto* graph = std::get_if<std::shared_ptr<const GraphProto>>(&attribute->value);
      if (graph == nullptr) continue;
      const auto first_own = static_cast<Slot>(linked_.slots.size());
      Scope inner{&scope, scope.prefix, scope.arguments, scope.opset, scope.depth + 1};
      node.bodies[name] = std::make_shared<const Block>(block(**graph, inner));
      add_captures(*node.bodies[name], first_own, node.reads);
    }
    nodes.push_back(std::move(node));
  }

  void inline_call(Node call, const FunctionProto& function, const Scope& outer, std::vector<Node>& nodes) {
    if (call.inputs.size() > function.inputs.size() || call.outputs.size() > function.outputs.size()) {
      throw invalid("node '{}' has more inputs or outputs than the function {}", call.name, function.name);
    }
    call.attributes.insert(function.defaults.begin(), function.defaults.end());
    call.inputs.resize(function.inputs.size(), no_slot);
    Scope scope{nullptr, call.name + "/", &call.attributes, function.opset.value_or(outer.opset), outer.depth + 1};
    for (std::size_t i = 0; i < call.inputs.size(); ++i) scope.names[function.inputs[i]] = call.inputs[i];
    std::unordered_map<std::string, Slot> outputs;
    for (std::size_t i = 0; i < call.outputs.size(); ++i) {
      if (call.outputs[i] != no_slot) outputs[function.outputs[i]] = call.outputs[i];
    }
    declare_outputs(function.nodes, scope, outputs);
    for (const NodeProto& node : function.nodes) add(node, scope, nodes);
    for (std::size_t i = 0; i < call.outputs.size(); ++i) {
      const Slot result = scope.find(function.outputs[i]);
      if (call.outputs[i] == no_slot || call.outputs[i] == result) continue;
      if (result == no_slot) throw invalid("node '{}' returns an input that it was not given", call.name);
      nodes.push_back(plain_node("Identity", call.name, {result}, call.outputs[i]));
    }
  }

  OperatorCallable callable_for(const NodeProto& node) {
    const auto& callables = linked_.options.callables;
    auto found = callables.find(fmt::format("{}:{}", node.domain, node.type));
    if (found == callables.end()) found = callables.find(node.type);
    return found != callables.end() ? callables_used_.insert(*found).first->second : nullptr;
  }

  /// The user's definition comes first, then the model's own, unless that stands for a standard operator.
  const FunctionProto* function_for(const NodeProto& node, bool is_built_in) const {
    const FunctionName name{node.domain, node.type, node.overload};
    if (const auto given = given_functions_.find(name); given != given_functions_.end()) return &given->second;
    const auto own = functions_.find(name);
    return own != functions_.end() && (!is_built_in || !node.domain.empty()) ? own->second : nullptr;
  }

  LinkedModel& linked_;
  std::map<FunctionName, const FunctionProto*> functions_;
  std::map<FunctionName, FunctionProto> given_functions_;
  std::map<std::string, OperatorCallable> callables_used_;
  std::unordered_set<std::string> node_names_;
  int64_t count_ = 0;
};

void mark_fixed(const Block& block, std::vector<SlotInfo>& slots) {
  for (const Node& node : block.nodes) {
    for (const auto& [name, body] : node.bodies) mark_fixed(*body, slots);
    const bool fixed = std::ranges::all_of(node.reads, [&](Slot slot) { return slots[slot].fixed; });
    for (const Slot slot : node.outputs) {
      if (slot != no_slot) slots[slot].fixed = fixed;
    }
  }
}

/// Marks the slots whose values decide a shape. It follows only the operators that exporters compute shapes with, since
/// each distinct value of a marked slot gets its own plan, and data that merely affects a size must not.
void mark_deciders(const Block& block, std::vector<SlotInfo>& slots) {
  static const std::set<std::string_view> shape_arithmetic{
      "Add", "Cast", "Ceil",       "Concat",  "Div",   "Equal", "Expand",  "Floor", "Gather",    "Identity", "Max",
      "Min", "Mul",  "ReduceProd", "Reshape", "Slice", "Split", "Squeeze", "Sub",   "Unsqueeze", "Neg",      "Where"};
  for (const Node& node : std::views::reverse(block.nodes)) {
    for (const auto& [name, body] : node.bodies) mark_deciders(*body, slots);
    const bool passes_on = shape_arithmetic.contains(node.type) && std::ranges::any_of(node.outputs, [&](Slot slot) {
                             return slot != no_slot && slots[slot].decides_shape;
                           });
    for (int i = 0; i < std::ssize(node.inputs); ++i) {
      if (node.inputs[i] == no_slot) continue;
      if (passes_on || std::ranges::count(node.op->shape_inputs, i) > 0) slots[node.inputs[i]].decides_shape = true;
    }
  }
}

/// Old converters write a free size as 0. Beside other inputs, an empty vector stands for one that is left out.
Declaration with_zeros_free(Declaration declaration, bool is_alone) {
  if (!declaration.dims || (declaration.dims->size() == 1 && !is_alone)) return declaration;
  for (Dim& dim : *declaration.dims) {
    if (dim.size == 0) dim.size.reset();
  }
  return declaration;
}

Declaration declaration_of(const ValueInfoProto& info, std::string_view role) {
  try {
    if (!info.other_kind.empty()) {
      throw Error(ErrorKind::unsupported, fmt::format("it is {}, and only tensors are supported", info.other_kind),
                  "set outputs to tensors that do not need it");
    }
    if (info.dims && info.dims->size() > max_rank) throw unsupported("its rank passes the limit of {}", max_rank);
    require(info.type_code != 0 || role == "output", "it has no element type");
    return {info.name, info.type_code == 0 ? std::nullopt : std::optional(holding_dtype(info.type_code)), info.dims};
  } catch (const Error& error) {
    throw error.within(fmt::format("{} '{}'", role, info.name));
  }
}

/// A free first size may be the batch or the length of a shape; it counts as 1.
bool is_small(const Declaration& input) {
  if (!input.dims) return false;
  double count = 1;
  for (std::size_t axis = 0; axis < input.dims->size(); ++axis) {
    count *= static_cast<double>((*input.dims)[axis].size.value_or(axis == 0 ? 1 : max_elements));
  }
  return count <= max_decider_size;
}

bool may_lower_often(const LinkedModel& linked) {
  const auto is_free = [](const Dim& dim) { return !dim.size; };
  const auto has_many_sizes = [&](const Declaration& input) {
    if (!input.dims || input.decides_shape) return true;
    return !input.dims->empty() && std::any_of(input.dims->begin() + 1, input.dims->end(), is_free);
  };
  const auto needs_host = [](const Node& node) { return !node.bodies.empty() || node.op->is(Trait::on_host); };
  return std::ranges::any_of(linked.inputs, has_many_sizes) || std::ranges::any_of(linked.main.nodes, needs_host);
}

}  // namespace

Operand Operand::sequence_of(std::vector<Value> elements) {
  Operand operand;
  operand.sequence = std::make_shared<const std::vector<Value>>(std::move(elements));
  return operand;
}

Operands WeightCache::get(const Node& node, int part, const std::function<Operands()>& compute) {
  {
    const std::scoped_lock lock(mutex_);
    if (const auto found = entries_.find({&node, part}); found != entries_.end()) return found->second;
  }
  Operands computed = compute();  // Not under the lock: a waiting thread may steal another sample's task.
  const std::scoped_lock lock(mutex_);
  return entries_.try_emplace({&node, part}, std::move(computed)).first->second;
}

Node plain_node(std::string_view type, const std::string& name, const std::vector<Slot>& inputs, Slot output) {
  return {name, std::string(type), find_operator("", type), latest_opset, {}, {}, inputs, {output}, inputs};
}

std::shared_ptr<const LinkedModel> link(const ModelProto& model, Files files, LinkOptions options) {
  if (!model.graph || model.graph->outputs.empty()) throw invalid("the model has no outputs");
  const GraphProto& graph = *model.graph;
  const auto is_standard = [](const NodeProto& node) { return node.domain.empty(); };
  require(model.opset || std::ranges::none_of(graph.nodes, is_standard),
          "the model does not say which opset it uses; the file may be cut short");
  Scope scope{.opset = model.opset.value_or(latest_opset)};
  if (scope.opset < 1 || scope.opset > latest_opset) {
    throw Error(ErrorKind::unsupported,
                fmt::format("the model uses opset {}, and the latest known is {}", scope.opset, latest_opset),
                "export it for an earlier opset, or upgrade anybatch");
  }

  auto linked = std::make_shared<LinkedModel>();
  linked->files = std::move(files);
  linked->options = std::move(options);
  Linker linker(model, *linked);
  linked->main = linker.block(graph, scope);
  linked->options.callables = linker.callables_used();
  linked->named = std::move(scope.names);
  for (const Node& node : linked->main.nodes) {  // Those from within functions.
    for (const Slot slot : node.outputs) {
      if (slot != no_slot) linked->named.emplace(linked->slots[slot].name, slot);
    }
  }
  if (!linked->options.outputs.empty()) cut_to_outputs(*linked, linked->options.outputs);
  refuse_what_is_missing(*linked);
  settle_narrow_types(*linked);
  add_random_keys(*linked);
  mark_mapped_weights(*linked);
  mark_fixed(linked->main, linked->slots);
  mark_deciders(linked->main, linked->slots);

  for (const ValueInfoProto& info : graph.inputs) {
    if (!linked->named.contains(info.name)) continue;  // The outputs that are asked for do not need it.
    const SlotInfo& slot = linked->slots[linked->named.at(info.name)];
    if (slot.fixed) continue;
    Declaration& input =
        linked->inputs.emplace_back(with_zeros_free(declaration_of(info, "input"), linked->main.inputs.size() == 1));
    input.decides_shape = slot.decides_shape && is_small(input);
  }
  for (const ValueInfoProto& info : linked->main.declared_outputs) {
    linked->outputs.push_back(with_zeros_free(declaration_of(info, "output"), true));
  }
  if (may_lower_often(*linked)) linked->cache = std::make_unique<WeightCache>();
  return linked;
}

}  // namespace anybatch::onnx
