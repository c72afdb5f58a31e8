#include "onnx/extents/carrier.hpp"

#include <algorithm>
#include <utility>

#include "graph/affine.hpp"
#include "onnx/extents/rewrites.hpp"
#include "onnx/extents/rules/rules.hpp"
#include "onnx/extents/trips.hpp"

namespace anybatch::onnx {
namespace {

/// An output is copied to the host with all its positions, unless only its outermost axis is cut.
constexpr int64_t largest_output = int64_t{1} << 22;

// What a CPU takes, in multiply-adds: for an element of any other operator, and to lower a node in a host step.
constexpr int64_t element_cost = 8;
constexpr int64_t host_node_cost = int64_t{1} << 17;

Size cost_of(const Value& value) {
  if (value.is_constant() || value.as<op::View>() != nullptr || value.operands().empty()) return 0;
  if (is_product(value)) return value.size() * depth_of(value);
  const bool reads_more = is_ordered(value.op()) || value.as<op::Reduce>() != nullptr;
  return (reads_more ? value.operand(0) : value).size() * element_cost;
}

}  // namespace

bool multiplies(const Node& node) {
  return node.op->is(Trait::multiplies) || std::ranges::any_of(node.bodies, [](const auto& body) {
           return std::ranges::any_of(body.second->nodes, multiplies);
         });
}

Counted Carrier::counted(const Value& tensor) const {
  const auto found = handles_.find(tensor);
  return found != handles_.end() ? found->second : Counted(tensor);
}

Value Carrier::handle(const Counted& x, bool is_weighed) {
  if (!x.has_extents()) return extents_.amounts().settled(x.value);
  // Repeats take no memory.
  const Value& stored = x.value.as<op::View>() != nullptr ? x.value.operand(0) : x.value;
  if (is_weighed) largest_weighed_ = std::max(largest_weighed_, stored.size());
  if (!extents_.allows_open_axes && stored.size() > largest_bounded_tensor && stored.size() > largest_weighed_)
    throw NeedsValue();
  return handles_.emplace(Value(dense_view(x.value.shape()), {x.value}), x).first->first;
}

bool Carrier::has_extents(const Operand& operand) const {
  const auto is_handle = [&](const Value& tensor) { return tensor && handles_.contains(tensor); };
  return is_handle(operand.tensor) || (operand.sequence && std::ranges::any_of(*operand.sequence, is_handle));
}

Operands Carrier::lower(const NodeContext& node) {
  if (is_suspended_) return node.lowered_with(node.operands());
  const std::size_t assumed = extents_.assumptions.size();
  const Value is_taken = extents_.is_taken;
  const bool allows_open_axes = extents_.allows_open_axes;
  const std::size_t made = extents_.size();
  const auto undo = [&] {
    extents_.assumptions.resize(assumed);
    extents_.is_taken = is_taken;
    extents_.allows_open_axes = allows_open_axes;
    extents_.leave_scope(made);
    is_suspended_ = false;
    return NeedsValue();
  };
  // What is wrong at the bounds may be right at the counts, or lie in a branch that is never taken. The host can tell.
  try {
    return carried(node);
  } catch (const NeedsValue&) {
    throw undo();
  } catch (const std::out_of_range&) {
    throw undo();
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::internal) throw;
    throw undo();
  }
}

Operands Carrier::carried(const NodeContext& node) {
  const Rule rule = rule_for(node.node());
  if (std::ranges::none_of(node.node().reads, [&](Slot slot) { return has_extents(node.read(slot)); })) {
    try {
      is_suspended_ = true;
      Operands results = node.lowered_with(node.operands());
      is_suspended_ = false;
      for (Operand& result : results) {
        if (result.tensor && extents_.size() > 0) result.tensor = extents_.amounts().settled(result.tensor);
      }
      return results;
    } catch (const NeedsValue&) {
      is_suspended_ = false;
    }
  }
  if (rule == nullptr) throw NeedsValue();
  ruled_.insert(node.node().name);
  return rule({node, *this, extents_});
}

bool Carrier::finish(Stage& stage) {
  Graph& graph = stage.graph;
  std::vector<Value> counts;
  for (std::size_t i = 0; i < graph.outputs.size(); ++i) {
    Counted x = counted(graph.outputs[i]);
    if (x.has_extents() && live_in(x.layout(1, x.rank())) && x.value.size() > largest_output) return false;
    for (int axis = 0; axis < x.rank(); ++axis) {
      if (x.extents[axis] == nullptr) continue;
      const Value count = x.axis(axis).count().value();
      auto known = std::ranges::find_if(counts, [&](const Value& each) { return is_same(each, count); });
      if (known == counts.end()) known = counts.insert(known, count);
      stage.cuts.push_back({i, axis, 1 + (known - counts.begin())});
      x = extents_.packed(x, axis);
    }
    graph.outputs[i] = x.value;
  }

  Graph needed = graph;
  needed.outputs.insert(needed.outputs.end(), counts.begin(), counts.end());
  needed.outputs.insert(needed.outputs.end(), extents_.assumptions.begin(), extents_.assumptions.end());
  for (const Value& value : topological_order(needed)) {
    const auto* nms = value.as<op::Nms>();
    if (nms == nullptr || nms->limit != too_many_survivors) continue;
    extents_.assume(is_negative(reduce(ReduceOp::max, pick(value, 1, nms->limit - 1), {0})));
  }
  Value holds = scalar(DType::boolean, 1);
  for (const Value& assumption : extents_.assumptions) holds = holds & assumption;
  counts.insert(counts.begin(), cast(holds, DType::i64));
  graph.outputs.push_back(stack(counts, 0));
  stage.gives_counts = true;
  if (stage.rest) stage.is_read_on_host.push_back(true);

  graph = with_siblings_batched(extents_.positions().resolved(graph));
  return true;
}

bool Carrier::is_cheap(const Graph& graph) const {
  Size at_bounds = 0;
  Size certain = 0;
  for (const Value& value : topological_order(graph)) {
    const bool packs_output = value.origin().empty();
    (packs_output || ruled_.contains(value.origin()) ? at_bounds : certain) += cost_of(value);
  }
  return at_bounds * 2 <= certain + 2 * host_node_cost * std::ssize(ruled_);
}

}  // namespace anybatch::onnx
