#include <algorithm>
#include <utility>

#include "onnx/extents/open_axes.hpp"
#include "onnx/extents/rules/rules.hpp"
#include "onnx/extents/trips.hpp"
#include "onnx/ops/control.hpp"

namespace anybatch::onnx {
namespace {

Value truth_of(const Site& site, const Operand& operand) {
  require(operand.tensor && operand.tensor.size() == 1, "a condition must be a tensor of one element");
  Counted x = site.carrier.counted(operand.tensor);
  for (int axis = 0; axis < x.rank(); ++axis) x = site.extents.conformed(x, axis, {1});
  return cast(site.extents.amounts().of(cast(x.value, DType::boolean)).value(), DType::boolean);
}

/// Lowers a body that only the samples run for which `condition` holds.
template <class Work>
auto only_if(Extents& extents, const Value& condition, const Work& work) {
  const Value outer = extents.is_taken;
  if (!condition.is_constant()) extents.is_taken = both(outer, condition);
  auto results = work();
  extents.is_taken = outer;
  return results;
}

/// The axis that is `a` where the condition holds and `b` elsewhere.
Axis either(Extents& extents, const Value& condition, const Axis& a, const Axis& b) {
  if (a.extent == b.extent && a.bound == b.bound) return a;
  const Size bound = std::max(a.bound, b.bound);
  const auto live = [&](const Axis& axis) {
    if (axis.bound == 0) return scalar(DType::boolean, 0);
    return resized(axis.extent != nullptr ? axis.extent->live : full(DType::boolean, {axis.bound}, 1), 0, bound);
  };
  return extents.where_live(where(condition, live(a), live(b)), a.is_packed() && b.is_packed());
}

Operand either(const Site& site, const Value& condition, const Operand& first, const Operand& second) {
  if (first.tensor == second.tensor && first.sequence == second.sequence) return first;
  if (!first.tensor || !second.tensor) throw NeedsValue();
  Counted a = site.carrier.counted(first.tensor);
  Counted b = site.carrier.counted(second.tensor);
  if (a.rank() != b.rank() || a.value.dtype() != b.value.dtype()) throw NeedsValue();
  // A branch with nothing to give leaves the other's values as they are, so their origin can still be seen.
  const Value& only = a.value.size() == 0 ? b.value : b.value.size() == 0 ? a.value : Value();
  Layout layout;
  for (int axis = 0; axis < a.rank(); ++axis)
    layout.push_back(either(site.extents, condition, a.axis(axis), b.axis(axis)));
  const auto at_bounds = [&](Value x) {
    for (int axis = 0; axis < x.rank(); ++axis) x = resized(x, axis, layout[axis].bound);
    return x;
  };
  return site.result(only ? at_bounds(only) : where(condition, at_bounds(a.value), at_bounds(b.value)), layout).front();
}

/// What the trips gave, along a new first axis on which those that were `taken` are live.
Counted stacked(const Site& site, std::vector<Counted> parts, const Axis& taken) {
  for (Counted& part : parts) part = {unsqueeze(part.value, 0), joined({{1}}, part.layout())};
  const Counted all = concatenated(site.extents, parts, 0);
  return {all.value, joined({taken}, all.layout(1, all.rank()))};
}

Operands arguments_of(const Block& body, const Value& number, const Operands& state) {
  Operands arguments{as_declared(body, 0, number), as_declared(body, 1, scalar(DType::boolean, 1))};
  arguments.insert(arguments.end(), state.begin(), state.end());
  return arguments;
}

/// With no trip, only the body's declaration tells the shape of what is collected.
void assume_a_trip(const Site& site, const Value& has_trip) {
  const auto declares_sizes = [](const ValueInfoProto& output) {
    return output.dims && std::ranges::all_of(*output.dims, [](const Dim& dim) { return dim.size.has_value(); });
  };
  const auto& outputs = site.node.body("body").declared_outputs;
  if (!std::all_of(outputs.begin() + site.node.input_count() - 1, outputs.end(), declares_sizes))
    site.extents.assume(has_trip);
}

/// Whether all that a body does with state number `i` is to add rows to its end.
bool only_appends(const Block& body, std::size_t i) {
  const Slot before = body.inputs.at(2 + i);
  const Slot after = body.outputs.at(1 + i);
  return std::ranges::count(body.outputs, before) == 0 && std::ranges::count(body.outputs, after) == 1 &&
         std::ranges::all_of(
             body.nodes,
             [&](const Node& node) {
               if (std::ranges::count(node.outputs, after) == 0)
                 return std::ranges::count(node.reads, before) + std::ranges::count(node.reads, after) == 0;
               const auto axis = node.attributes.find("axis");
               const auto* number =
                   axis != node.attributes.end() ? std::get_if<int64_t>(&axis->second->value) : nullptr;
               return node.type == "Concat" && number != nullptr && *number == 0 && node.inputs.front() == before &&
                      std::ranges::count(node.inputs, before) == 1;
             }) &&
         std::ranges::any_of(body.nodes, [&](const Node& node) { return std::ranges::count(node.outputs, after) > 0; });
}

/// Whether no trip of a Loop needs anything of those before it.
bool has_independent_trips(const NodeContext& node) {
  const Block& body = node.body("body");
  const bool starts = !node.has_input(1) || is_all(node.input(1), 1);
  return starts && node.has_input(0) && std::ranges::all_of(axis_range(0, node.input_count() - 2), [&](int i) {
           return node.operand(2 + i).tensor && node.input(2 + i).rank() > 0 && only_appends(body, i);
         });
}

/// Lowers the body once, and gives all its values an axis for the trips.
Operands mapped_loop(const Site& site, const Amount& limit) {
  const NodeContext& node = site.node;
  Extents& extents = site.extents;
  const Axis trips = extents.of_size(extents.amounts().of(max(limit.value(), 0.0)));
  if (trips.bound == 0) throw NeedsValue();
  const Value has_trip = truth_of(site, is_positive(trips.count().value()));
  // Dead trips repeat the first, so they are as harmless as that.
  const Value numbers = masked({extents.numbers(trips), {trips}}, {0}, scalar(DType::i64, 0));
  const Value trip = input({DType::i64, {}});
  extents.amounts().declare(trip, trips.bound - 1);
  Operands state;
  for (int i = 2; i < node.input_count(); ++i) state.emplace_back(slice(site.input(i).value, 0, 0, 0));

  const std::size_t assumed = extents.assumptions.size();
  const std::size_t made = extents.size();
  const bool allowed_open_axes = std::exchange(extents.allows_open_axes, true);
  std::vector<Counted> parts = only_if(extents, has_trip, [&] {
    const Operands results = node.run(node.body("body"), arguments_of(node.body("body"), trip, state));
    if (!is_all(truth_of(site, results.at(0)), 1)) throw NeedsValue();
    std::vector<Counted> own;
    for (const Operand& result : std::span(results).subspan(1)) {
      if (!result.tensor) throw NeedsValue();
      Counted& part = own.emplace_back(site.carrier.counted(result.tensor));
      // What the trips give has one shape, so a size that seems to depend on the trip is taken to be at its bound.
      for (int axis = 0; axis < part.rank(); ++axis) {
        if (part.extents[axis] == nullptr || !depends_on(part.extents[axis]->live, trip)) continue;
        if (axis == 0 && own.size() <= state.size()) throw NeedsValue();
        part = extents.conformed(part, axis, {part.value.dim(axis)});
      }
    }
    return own;
  });
  extents.allows_open_axes = allowed_open_axes;
  extents.leave_scope(made);

  Value holds = scalar(DType::boolean, 1);
  for (const Value& assumption : std::span(extents.assumptions).subspan(assumed)) holds = holds & assumption;
  extents.assumptions.resize(assumed);
  OpenAxes open(extents.positions(), trip);
  std::vector<Value> values{open.closed(holds)};
  for (const Counted& part : parts) values.push_back(open.closed(part.value));
  values = for_all_trips(values, trip, numbers);
  extents.assume(cast(reduce(ReduceOp::min, cast(values[0], DType::i32), {0}), DType::boolean));
  assume_a_trip(site, has_trip);

  Operands results;
  for (std::size_t i = 0; i < parts.size(); ++i) {
    Counted all(values[1 + i], joined({trips}, parts[i].layout()));
    if (i < state.size()) {
      std::vector<std::optional<Amount>> sizes{std::nullopt};
      for (const Axis& axis : all.layout(2, all.rank())) sizes.emplace_back(axis.count());
      all = reshaped(extents, all, sizes);
      const Counted start = site.input(static_cast<int>(2 + i));
      // With no trip the start is the result, so its other sizes count even if it is empty.
      if (start.value.size() > 0 || start.has_extents() ||
          bounds_of(start.layout(1, start.rank())) != bounds_of(all.layout(1, all.rank())))
        all = concatenated(extents, {start, all}, 0);
    }
    results.emplace_back(site.carrier.handle(all, true));
  }
  return results;
}

}  // namespace

Operands carry_if(const Site& site) {
  const Value condition = truth_of(site, site.node.operand(0));
  const auto branch = [&](bool then) {
    return only_if(site.extents, then ? condition : negated(condition),
                   [&] { return site.node.run(site.node.body(then ? "then_branch" : "else_branch"), {}); });
  };
  if (condition.is_constant()) return branch(known_truth(condition));
  // A model has such a branch to save its work.
  if (multiplies(site.node.node()) && !site.carrier.is_in_body()) throw NeedsValue();
  Operands results = branch(true);
  const Operands others = branch(false);
  for (std::size_t i = 0; i < results.size(); ++i) results[i] = either(site, condition, results[i], others.at(i));
  return results;
}

Operands carry_loop(const Site& site) {
  const NodeContext& node = site.node;
  const Block& body = node.body("body");
  const Value limit = node.has_input(0) ? site.amounts(0).at(0).value() : scalar(DType::i64, INFINITY);
  Value goes_on = node.has_input(1) ? truth_of(site, node.operand(1)) : scalar(DType::boolean, 1);
  require(node.input_count() >= 2 && std::ssize(body.outputs) >= node.input_count() - 1,
          "the body has too few outputs");
  if (has_independent_trips(node)) {
    const Amount trips = site.amounts(0).at(0);
    if (trips.is_within(INT32_MAX) &&
        (!trips.known() || trips.known()->is_free() || trips.known() > Size(max_unrolled_trips)))
      return mapped_loop(site, trips);
  }
  if (has_free_limit(node)) throw NeedsValue();
  Operands state(node.operands().begin() + 2, node.operands().end());
  std::vector<std::vector<Counted>> collected(body.outputs.size() - 1 - state.size());
  std::vector<Value> taken;
  while (true) {
    const Value number = size_as(DType::i64, taken.size());
    const Value is_taken = truth_of(site, goes_on & less(number, limit));
    if (is_taken.is_constant() && !known_truth(is_taken)) break;
    if (std::ssize(taken) == max_unrolled_trips || (!is_taken.is_constant() && multiplies(node.node())))
      throw NeedsValue();
    const Operands arguments = arguments_of(body, number, state);
    const Operands results =
        only_if(site.extents, is_taken, [&] { return node.run(body, arguments, std::ssize(taken)); });
    goes_on = is_taken & only_if(site.extents, is_taken, [&] { return truth_of(site, results[0]); });
    for (std::size_t i = 0; i < state.size(); ++i)
      state[i] = is_taken.is_constant() ? results[1 + i] : either(site, is_taken, results[1 + i], state[i]);
    for (std::size_t i = 0; i < collected.size(); ++i) {
      const Value& tensor = results[1 + state.size() + i].tensor;
      require(static_cast<bool>(tensor), "only tensors can be collected");
      collected[i].push_back(site.carrier.counted(tensor));
    }
    taken.push_back(is_taken);
  }
  if (collected.empty()) return state;
  if (taken.empty()) throw NeedsValue();
  assume_a_trip(site, taken.front());
  const Axis trips = taken.back().is_constant() ? Axis{taken.size()} : site.extents.where_live(stack(taken, 0), true);
  for (const std::vector<Counted>& parts : collected) state.push_back(site.result(stacked(site, parts, trips)).front());
  return state;
}

Operands carry_handles(const Site& site) {
  if (site.node.node().type == "SequenceAt") site.fixed(1);
  return site.node.lowered_with(site.node.operands());
}

Operands carry_concat_from_sequence(const Site& site) {
  std::vector<Counted> parts;
  for (const Value& element : site.node.sequence(0)) parts.push_back(site.carrier.counted(element));
  const bool adds_axis = site.node.flag("new_axis");
  const int axis = site.node.axis(parts.at(0).rank() + (adds_axis ? 1 : 0));
  for (Counted& part : adds_axis ? std::span(parts) : std::span<Counted>())
    part = {unsqueeze(part.value, axis), joined(joined(part.layout(0, axis), {{1}}), part.layout(axis, part.rank()))};
  return site.result(concatenated(site.extents, parts, axis));
}

}  // namespace anybatch::onnx
