#include "graph/graph.hpp"

#include <algorithm>
#include <array>
#include <atomic>

#include "base/error.hpp"
#include "graph/affine.hpp"
#include "graph/lazy_tensor.hpp"

namespace anybatch {

struct Value::Node {
  Op op;
  std::vector<Value> operands;
  Type type;
  std::uint64_t serial = 0;
  std::string name;
  std::string origin;

  Node() = default;
  Node(const Node&) = delete;
  Node& operator=(const Node&) = delete;

  // Iterative, since the default destructor would recurse as deep as the graph is long.
  ~Node() {
    std::vector<Value> pending = std::move(operands);
    while (!pending.empty()) {
      const Value last = std::move(pending.back());
      pending.pop_back();
      if (last.node_.use_count() > 1) continue;
      std::ranges::move(last.node_->operands, std::back_inserter(pending));
      last.node_->operands.clear();
    }
  }
};

Value::Value(Op op, std::vector<Value> operands) {
  static std::atomic<std::uint64_t> next_serial = 0;
  std::vector<Type> types;
  types.reserve(operands.size());
  for (const Value& operand : operands) types.push_back(operand.type());
  node_ = std::make_shared<Node>();
  node_->type = infer(op, types);
  node_->op = std::move(op);
  node_->operands = std::move(operands);
  node_->serial = next_serial++;
}

const Op& Value::op() const { return node_->op; }
const std::vector<Value>& Value::operands() const { return node_->operands; }
const std::string& Value::name() const { return node_->name; }
const std::string& Value::origin() const { return node_->origin; }
std::uint64_t Value::serial() const { return node_->serial; }

const Type& Value::type() const {
  ensure(node_ != nullptr, "a value that is used exists");
  return node_->type;
}

bool Value::is(ScalarOp function) const {
  const auto* map = as<op::Map>();
  return map != nullptr && map->function == function;
}

const Tensor* Value::constant() const {
  const auto* constant = as<op::Constant>();
  if (constant == nullptr) return nullptr;
  return constant->lazy ? &constant->lazy->kept() : &constant->tensor;
}

std::shared_ptr<const LazyTensor> Value::lazy() const { return is_constant() ? as<op::Constant>()->lazy : nullptr; }

void Value::label(const std::string& name, const std::string& origin) const {
  for (const Value* same = this; !same->is_constant() && same->name().empty(); same = &same->operand(0)) {
    same->node_->name = name;
    if (same->as<op::View>() == nullptr || !identical(same->size(), same->operand(0).size())) break;
  }
  if (origin.empty()) return;
  std::vector<Value> pending{*this};
  while (!pending.empty()) {
    const Value value = std::move(pending.back());
    pending.pop_back();
    if (value.operands().empty() || !value.origin().empty()) continue;
    value.node_->origin = origin;
    pending.insert(pending.end(), value.operands().begin(), value.operands().end());
  }
}

bool is_reshape(const Value& value) {
  const auto* view = value.as<op::View>();
  return view != nullptr && is_dense(*view) && identical(value.size(), value.operand(0).size());
}

const Value& without_reshapes(const Value& value) {
  const Value* inner = &value;
  while (is_reshape(*inner)) inner = &inner->operand(0);
  return *inner;
}

bool is_product(const Value& value) { return arithmetic_in(value.op()) != nullptr; }

std::vector<Value> topological_order(const Graph& graph) {
  std::vector<Value> order;
  ValueSet seen;
  const auto reach = [&](const std::vector<Value>& values) {
    for (const Value& value : values) {
      if (seen.insert(value).second) order.push_back(value);
    }
  };
  reach(graph.inputs);
  reach(graph.outputs);
  for (std::size_t done = 0; done < order.size();) reach(order[done++].operands());  // `reach` appends to it.
  std::ranges::sort(order, {}, &Value::serial);
  return order;
}

ValueMap<std::vector<Value>> users_of(const Graph& graph) {
  ValueMap<std::vector<Value>> users;
  for (const Value& value : topological_order(graph)) {
    users.try_emplace(value);
    for (const Value& operand : value.operands()) {
      std::vector<Value>& readers = users.at(operand);
      if (readers.empty() || readers.back() != value) readers.push_back(value);
    }
  }
  return users;
}

Graph rewrite(const Graph& graph, const std::function<Value(const Value&, std::vector<Value>)>& replace) {
  ValueMap<Value> replacements;
  const auto replaced = [&](std::vector<Value> values) {
    for (Value& value : values) value = replacements.at(value);
    return values;
  };
  for (const Value& old : topological_order(graph)) {
    const Value value = old.as<op::Input>() != nullptr ? old : replace(old, replaced(old.operands()));
    ensure(value.type() == old.type(), "a replacement has the type of what it replaces");
    if (value != old) value.label(old.name(), old.origin());
    replacements.emplace(old, value);
  }
  return {graph.inputs, replaced(graph.outputs)};
}

std::string to_string(const Type& type) { return fmt::format("{} {}", name_of(type.dtype), to_string(type.shape)); }

std::string to_string(const Graph& graph) {
  static constexpr std::array<std::string_view, std::variant_size_v<Op>> op_names{
      "input",   "constant", "table", "map", "view",       "pad",    "concat", "gather",    "reduce",
      "scatter", "scan",     "top_k", "nms", "recurrence", "matmul", "conv",   "normalize", "attention"};
  static constexpr std::array norm_names{"softmax", "log_softmax", "standardize", "rms_normalize"};
  ValueMap<std::size_t> numbers;
  std::string text;
  for (const Value& value : topological_order(graph)) {
    const auto* map = value.as<op::Map>();
    std::string_view name = map != nullptr ? name_of(map->function) : op_names.at(value.op().index());
    if (const auto* norm = value.as<op::Normalize>()) name = norm_names.at(static_cast<std::size_t>(norm->kind));
    text += fmt::format("%{} = {}", numbers.size(), name);
    numbers.emplace(value, numbers.size());
    for (const Value& operand : value.operands()) text += fmt::format(" %{}", numbers.at(operand));
    if (const auto* view = value.as<op::View>())
      text += fmt::format(" at {} + {}", view->offset, to_string(view->strides));
    text += fmt::format(" : {} {}\n", to_string(value.type()), value.name());
  }
  for (const Value& output : graph.outputs) text += fmt::format("output %{}\n", numbers.at(output));
  return text;
}

}  // namespace anybatch
