#include "onnx/stages.hpp"

#include <algorithm>
#include <atomic>
#include <ranges>

#include "base/sizes/trace.hpp"
#include "builder/size_arithmetic.hpp"
#include "onnx/extents/carrier.hpp"
#include "onnx/ops/control.hpp"
#include "onnx/stages/body.hpp"
#include "onnx/stages/remainder.hpp"

namespace anybatch::onnx {

namespace {

/// Notes which node pins each free size of a stage's inputs.
class PinWatch {
 public:
  explicit PinWatch(const std::vector<Value>& inputs) : inputs_(inputs) {
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      for (std::size_t axis = 0; axis < inputs[i].shape().size(); ++axis) {
        if (inputs[i].shape()[axis].is_free()) free_.emplace_back(i, axis);
      }
    }
  }

  void after(const Node& node, Stage& stage) {
    std::erase_if(free_, [&](const auto& place) {
      return !inputs_[place.first].shape()[place.second].is_free() && stage.pinned_by.emplace(place, node.name).second;
    });
  }

 private:
  const std::vector<Value>& inputs_;
  std::vector<std::pair<std::size_t, std::size_t>> free_;
};

/// Whether it is known before any sample runs, but for the free sizes.
bool is_fixed(const Operand& operand) { return is_constant(operand) || (operand.tensor && sizes_in(operand.tensor)); }

/// Lowers what it can. A deferred node that knows its outputs' types leaves placeholders for them; the nodes that read
/// those are lowered only to infer their own types.
void lower_tasks(const Remainder& todo, Sweep& sweep, Stage& stage) {
  PinWatch pins(todo.parameters);
  Frame& frame = sweep.frame();
  const auto has_type = [&](Slot slot) { return sweep.is_ready(slot) || frame[slot].tensor; };
  for (const Remainder::Task& task : todo.tasks) {
    const Node& node = *task.node;
    const bool can_run = sweep.can_run(node);
    if (!std::ranges::all_of(node.reads, has_type)) {
      sweep.put_off({&node});
      continue;
    }
    try {
      frame.run(node);
      pins.after(node, stage);
    } catch (const NeedsValue& need) {
      stage.must_keep_sizes_free |= dynamic_cast<const FreeLength*>(&need) != nullptr;
      for (std::size_t i = 0; i < std::min(need.outputs.size(), node.outputs.size()); ++i) {
        if (node.outputs[i] != no_slot) frame[node.outputs[i]] = input(need.outputs[i]);
      }
      const auto is_known = [&](int i) {
        return i >= std::ssize(node.inputs) || node.inputs[i] == no_slot || is_fixed(frame[node.inputs[i]]);
      };
      sweep.put_off({&node, can_run && std::ranges::all_of(node.op->shape_inputs, is_known)});
      continue;
    }
    if (can_run || std::ranges::all_of(node.outputs, [&](Slot s) { return s == no_slot || is_fixed(frame[s]); })) {
      sweep.finish(node);
    } else {
      sweep.put_off({&node});
    }
  }
}

/// Whether all that is left to do with a slot is to pool its regions, in a way that a stage can.
bool is_only_pooled(const Remainder& rest, Slot slot) {
  return std::ranges::all_of(rest.tasks, [&](const Remainder::Task& task) {
    const Node& node = *task.node;
    if (std::ranges::count(node.reads, slot) == 0) return true;
    if (!node.op->is(Trait::pools_regions) || task.needs_host || node.inputs.front() != slot) return false;
    const auto ratio = node.attributes.find("sampling_ratio");
    const auto* points = ratio != node.attributes.end() ? std::get_if<int64_t>(&ratio->second->value) : nullptr;
    return points != nullptr && *points > 0;
  });
}

/// Whether only nested plans read a slot, and only as data.
bool is_only_nested(const Remainder& rest, Slot slot) {
  return !rest.linked->slots[slot].decides_shape && !rest.sizes.contains(slot) &&
         std::ranges::all_of(rest.tasks, [&](const Remainder::Task& task) {
           return std::ranges::count(task.node->reads, slot) == 0 || can_nest(*task.node);
         });
}

Stage swept(const Remainder& todo, Sweep& sweep) {
  for (const Slot slot : todo.passed_on) sweep.frame()[slot] = permute(sweep.frame()[slot].tensor, {0, 3, 1, 2});
  Stage stage{{todo.parameters, {}}};
  lower_tasks(todo, sweep, stage);
  Graph& graph = stage.graph;
  const std::shared_ptr<Remainder> rest = sweep.rest([&](const std::string& name, const Value& value) {
    stage.results.push_back(name);
    graph.outputs.push_back(value);
  });
  if (!rest) return stage;

  static std::atomic<std::uint64_t> last_id = 0;
  rest->id = ++last_id;
  stage.first_deferred = rest->tasks.front().node->name;
  stage.deferred_count = rest->tasks.size();
  for (const auto& [name, slot] : rest->results) {
    stage.later_results.push_back(name);
    if (const Value& stand_in = sweep.frame()[slot].tensor) stage.later_types[name] = stand_in.type();
  }
  ValueMap<std::size_t> places;
  for (std::size_t i = 0; i < graph.inputs.size(); ++i) places.emplace(graph.inputs[i], i);
  for (std::size_t i = 0; i < graph.outputs.size(); ++i) places.emplace(graph.outputs[i], graph.inputs.size() + i);
  const auto hand_over = [&](const Value& value) {
    if (value.is_constant()) return value;
    if (places.emplace(value, graph.inputs.size() + graph.outputs.size()).second) graph.outputs.push_back(value);
    rest->sources.push_back(places.at(value));
    return rest->parameters.emplace_back(input(value.type()));
  };
  for (auto& [slot, operand] : rest->live) {
    if (is_constant(operand)) continue;
    const std::size_t first = rest->sources.size();
    if (const auto sizes = operand.tensor ? sizes_in(operand.tensor) : std::nullopt) rest->sizes[slot] = *sizes;
    const bool is_passed_on =
        !todo.is_body && operand.tensor && operand.tensor.rank() == 4 && is_only_pooled(*rest, slot);
    const bool is_read = !is_passed_on && !(operand.tensor && is_only_nested(*rest, slot));
    if (is_passed_on) rest->passed_on.push_back(slot);
    operand =
        is_passed_on ? Operand(hand_over(permute(operand.tensor, {0, 2, 3, 1}))) : with_tensors(operand, hand_over);
    stage.is_read_on_host.resize(graph.inputs.size() + graph.outputs.size());
    for (std::size_t i = first; is_read && i < rest->sources.size(); ++i)
      stage.is_read_on_host[rest->sources[i]] = true;
  }
  stage.is_read_on_host.resize(graph.inputs.size() + graph.outputs.size());
  stage.rest = rest;
  return stage;
}

/// Whether any of the nodes would repay a stage of its own.
bool has_heavy_work(const Remainder& rest) {
  return std::ranges::any_of(rest.tasks, [](const Remainder::Task& task) {
    return multiplies(*task.node) || task.node->op->is(Trait::pools_regions);
  });
}

/// The stage that keeps extents on the device, if it leaves less to the host than `plain` does. A later stage is
/// traced for the host's counts, so where one is needed anyway, the host finds them all. `todo` is what `plain`
/// has not lowered.
Stage with_extents(const Remainder& todo, Stage plain, Counting counting) {
  Carrier carrier(todo.is_body);
  Sweep sweep(todo, [&](const NodeContext& node) { return carrier.lower(node); });
  Stage stage = swept(todo, sweep);
  if (stage.rest && (stage.deferred_count >= plain.deferred_count || has_heavy_work(*stage.rest))) {
    plain.first_deferred = stage.first_deferred;
    return plain;
  }
  if (!carrier.finish(stage) || (counting == Counting::where_cheaper && !carrier.is_cheap(stage.graph))) return plain;
  if (!stage.rest) stage.first_deferred = plain.first_deferred;
  stage.deferred_count = plain.deferred_count;
  stage.pinned_by.merge(plain.pinned_by);
  stage.must_keep_sizes_free = plain.must_keep_sizes_free;
  return stage;
}

/// What a host step left, with a symbol for each of its counts.
Remainder with_symbols(Remainder rest, const Shape& counts, SizeTrace& trace) {
  std::vector<Size> symbols;
  for (const int64_t count : counts) symbols.push_back(trace.add_symbol(fmt::format("count{}", symbols.size()), count));
  ValueMap<Sizes> sizes;  // The shape of a parameter, or the elements of a constant.
  for (std::size_t i = 0; i < symbols.size(); ++i) {
    const auto& [value, place] = rest.counts[i];
    sizes.try_emplace(value, value.is_constant() ? Sizes(known_integers(value)) : value.shape()).first->second[place] =
        symbols[i];
  }
  ValueMap<Value> traced;
  const auto replace = [&](const Value& value) {
    const auto found = sizes.find(value);
    if (found == sizes.end()) return value;
    Value& replacement = traced[value];
    if (replacement) return replacement;
    if (value.is_constant()) return replacement = cast(reshape(integers(found->second), value.shape()), value.dtype());
    replacement = input({value.dtype(), found->second});
    replacement.label(value.name(), value.origin());
    return replacement;
  };
  std::ranges::transform(rest.parameters, rest.parameters.begin(), replace);
  for (auto& [slot, operand] : rest.live) operand = with_tensors(operand, replace);
  return rest;
}

}  // namespace

std::vector<Remainder::Task> tasks_for(const Remainder& todo, const Block& block) {
  std::vector<bool> needed(todo.linked->slots.size());
  for (const auto& [name, slot] : todo.results) needed[slot] = true;
  std::vector<Remainder::Task> tasks;
  for (const Node& node : std::views::reverse(block.nodes)) {
    if (std::ranges::none_of(node.outputs, [&](Slot slot) { return slot != no_slot && needed[slot]; })) continue;
    for (const Slot slot : node.reads) needed[slot] = true;
    tasks.push_back({&node});
  }
  std::ranges::reverse(tasks);
  return tasks;
}

Stage lower_stage(const Remainder& todo, Counting counting) {
  Sweep sweep(todo);
  Stage plain = swept(todo, sweep);
  if (counting == Counting::on_host || !plain.rest) return plain;
  return with_extents(sweep.unfinished(), std::move(plain), counting);
}

Stage lower(const Model& model, std::span<const StageInput> inputs, std::span<const std::string> taps,
            Counting counting) {
  const LinkedModel& linked = *model.linked();
  ensure(inputs.size() == linked.inputs.size(), "lowering is told about every input");
  linked.files.check_unchanged();
  Remainder todo{model.linked()};
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const Value& parameter = todo.parameters.emplace_back(input(inputs[i].type, inputs[i].shared));
    parameter.label(linked.inputs[i].name, linked.inputs[i].name);
    const std::optional<Tensor>& value = inputs[i].value;
    const bool is_empty = parameter.size() == 0;
    todo.live.emplace_back(linked.main.inputs[i], value      ? constant(Tensor::copy_of(*value))
                                                  : is_empty ? full(parameter.dtype(), parameter.shape(), 0)
                                                             : parameter);
  }
  std::unordered_set<std::string_view> listed;
  for (const Declaration& output : linked.outputs) {
    listed.insert(output.name);
    todo.results.emplace_back(output.name, linked.named.at(output.name));
  }
  for (const std::string& tap : taps) {
    if (!linked.named.contains(tap)) {
      throw Error(ErrorKind::bad_option, fmt::format("the model has no tensor named '{}'", tap));
    }
    if (listed.insert(tap).second) todo.results.emplace_back(tap, linked.named.at(tap));
  }
  todo.tasks = tasks_for(todo, linked.main);
  return lower_stage(todo, counting);
}

Stage lower(const HostStep& step, SizeTrace* trace) {
  return lower_stage(trace != nullptr ? with_symbols(*step.rest, step.counts, *trace) : *step.rest, Counting::on_host);
}

}  // namespace anybatch::onnx
