#include "onnx/stages.hpp"

#include <algorithm>
#include <ranges>

#include "onnx/limits.hpp"
#include "onnx/node_context.hpp"

namespace anybatch::onnx {

struct Remainder {
  struct Task {
    const Node* node;
    bool needs_host = false;  ///< A stage has tried it with its shape inputs known, and still lacked a value.
  };

  std::shared_ptr<const LinkedModel> linked;
  std::vector<Task> tasks;
  std::vector<std::pair<std::string, Slot>> results;
  /// What the tasks read from earlier work. Each tensor in it is a constant or one of `parameters`.
  std::vector<std::pair<Slot, Operand>> live;
  std::vector<Value> parameters;
  /// After a stage, where each parameter is among the inputs and then the outputs of its graph.
  std::vector<std::size_t> sources;
};

namespace {

/// A node with this many multiply-adds repays a device stage, which costs copies and a plan for each shape.
constexpr double heavy_work = 1 << 21;

bool is_constant(const Operand& operand) {
  const auto constant = [](const Value& value) { return value.is_constant(); };
  return operand.sequence ? std::ranges::all_of(*operand.sequence, constant)
                          : !operand.tensor || constant(operand.tensor);
}

Operand with_tensors(const Operand& operand, const std::function<Value(const Value&)>& replace) {
  if (!operand.sequence) return operand.tensor ? Operand(replace(operand.tensor)) : Operand();
  std::vector<Value> elements;
  for (const Value& element : *operand.sequence) elements.push_back(replace(element));
  return Operand::sequence_of(std::move(elements));
}

/// One sweep over the tasks that are left, which finishes some of them.
class Sweep {
 public:
  explicit Sweep(const Remainder& before)
      : before_(before),
        frame_(*before.linked),
        ready_(before.linked->slots.size()),
        readers_(before.linked->slots.size()) {
    for (const auto& [name, slot] : before.results) ++readers_[slot];
    for (const Remainder::Task& task : before.tasks) {
      for (const Slot slot : task.node->reads) ++readers_[slot];
    }
    for (const auto& [slot, operand] : before.live) {
      frame_[slot] = operand;
      ready_[slot] = true;
    }
  }

  Frame& frame() { return frame_; }
  bool is_ready(Slot slot) const { return ready_[slot]; }
  bool can_run(const Node& node) const {
    return std::ranges::all_of(node.reads, [&](Slot slot) { return is_ready(slot); });
  }

  /// Marks the node's outputs as ready, and frees the operands that nothing else reads.
  void finish(const Node& node) {
    for (const Slot slot : node.outputs) {
      if (slot != no_slot) ready_[slot] = true;
    }
    for (const Slot slot : node.reads) {
      if (--readers_[slot] == 0) frame_[slot] = {};
    }
  }
  void put_off(Remainder::Task task) { tasks_.push_back(task); }

  /// Hands each finished result to `deliver`, and gives what is left, if anything is.
  std::shared_ptr<Remainder> rest(const std::function<void(const std::string&, const Value&)>& deliver) {
    auto rest = std::make_shared<Remainder>(Remainder{before_.linked, std::move(tasks_)});
    for (const auto& [name, slot] : before_.results) {
      if (!is_ready(slot)) {
        rest->results.emplace_back(name, slot);
        continue;
      }
      if (!frame_[slot].tensor) throw unsupported("output '{}' is not a tensor, and only those are supported", name);
      deliver(name, frame_[slot].tensor);
    }
    if (rest->results.empty()) return nullptr;
    std::vector<bool> unlisted = ready_;
    for (const Remainder::Task& task : rest->tasks) {
      for (const Slot slot : task.node->reads) {
        if (unlisted[slot]) rest->live.emplace_back(slot, frame_[slot]);
        unlisted[slot] = false;
      }
    }
    return rest;
  }

 private:
  const Remainder& before_;
  Frame frame_;
  std::vector<bool> ready_;
  std::vector<int> readers_;
  std::vector<Remainder::Task> tasks_;
};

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
      for (std::size_t i = 0; i < std::min(need.outputs.size(), node.outputs.size()); ++i) {
        if (node.outputs[i] != no_slot) frame[node.outputs[i]] = input(need.outputs[i]);
      }
      const auto is_known = [&](int i) {
        return i >= std::ssize(node.inputs) || node.inputs[i] == no_slot || is_constant(frame[node.inputs[i]]);
      };
      sweep.put_off({&node, can_run && std::ranges::all_of(node.op->shape_inputs, is_known)});
      continue;
    }
    if (can_run || std::ranges::all_of(node.outputs, [&](Slot s) { return s == no_slot || is_constant(frame[s]); })) {
      sweep.finish(node);
    } else {
      sweep.put_off({&node});
    }
  }
}

Stage lower_stage(const Remainder& todo) {
  Sweep sweep(todo);
  Stage stage{{todo.parameters, {}}};
  lower_tasks(todo, sweep, stage);
  Graph& graph = stage.graph;
  const std::shared_ptr<Remainder> rest = sweep.rest([&](const std::string& name, const Value& value) {
    stage.results.push_back(name);
    graph.outputs.push_back(value);
  });
  if (!rest) return stage;

  stage.first_deferred = rest->tasks.front().node->name;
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
    if (!is_constant(operand)) operand = with_tensors(operand, hand_over);
  }
  stage.rest = rest;
  return stage;
}

/// The nodes that the results depend on.
std::vector<Remainder::Task> tasks_for(const Remainder& todo) {
  std::vector<bool> needed(todo.linked->slots.size());
  for (const auto& [name, slot] : todo.results) needed[slot] = true;
  std::vector<Remainder::Task> tasks;
  for (const Node& node : std::views::reverse(todo.linked->main.nodes)) {
    if (std::ranges::none_of(node.outputs, [&](Slot slot) { return slot != no_slot && needed[slot]; })) continue;
    for (const Slot slot : node.reads) needed[slot] = true;
    tasks.push_back({&node});
  }
  std::ranges::reverse(tasks);
  return tasks;
}

/// Turns the sample's own tensors in `rest` into parameters, except those that decide shapes, which join the key.
void parametrize(const Remainder& before, Remainder& rest, HostStep& step) {
  const LinkedModel& linked = *rest.linked;
  std::vector<bool> same_for_all(linked.slots.size());
  for (const auto& [slot, operand] : before.live) same_for_all[slot] = is_constant(operand);
  for (const Remainder::Task& task : rest.tasks) step.key += fmt::format("{},", task.node - linked.main.nodes.data());
  for (auto& [slot, operand] : rest.live) {
    if (same_for_all[slot]) continue;
    const SlotInfo& info = linked.slots[slot];
    const bool is_sequence = operand.sequence != nullptr;
    step.key += is_sequence ? "|sequence" : "|";
    operand = with_tensors(operand, [&](const Value& value) {
      const Tensor& tensor = known(value);
      step.key += to_string(value.type());
      if (tensor.size() == 0 || (info.decides_shape && tensor.size() <= max_decider_size)) {
        for (const std::byte byte : tensor.bytes()) step.key += fmt::format("{:02x}", static_cast<int>(byte));
        return value;
      }
      step.next_inputs.push_back(tensor);
      rest.parameters.push_back(input(value.type()));
      rest.parameters.back().label(is_sequence ? "" : info.name, info.name);
      return rest.parameters.back();
    });
  }
}

}  // namespace

Stage lower(const Model& model, std::span<const StageInput> inputs, std::span<const std::string> taps) {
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
  todo.tasks = tasks_for(todo);
  return lower_stage(todo);
}

HostStep run_host_step(const Stage& stage, std::span<const Tensor> inputs, std::span<const Tensor> outputs) {
  const Remainder& todo = *stage.rest;
  Sweep sweep(todo);
  ValueMap<Value> arguments;
  for (std::size_t i = 0; i < todo.parameters.size(); ++i) {
    const std::size_t source = todo.sources[i];
    ensure(source < inputs.size() + outputs.size(), "a host step is given all of its stage's tensors");
    const Tensor& tensor = source < inputs.size() ? inputs[source] : outputs[source - inputs.size()];
    arguments[todo.parameters[i]] = constant(tensor.reshaped(todo.parameters[i].shape()));
  }
  const auto bind = [&](const Value& value) { return value.is_constant() ? value : arguments.at(value); };
  for (const auto& [slot, operand] : todo.live) {
    if (!is_constant(operand)) sweep.frame()[slot] = with_tensors(operand, bind);
  }

  for (const Remainder::Task& task : todo.tasks) {
    if (sweep.can_run(*task.node) && (task.needs_host || sweep.frame().work_of(*task.node) < heavy_work)) {
      sweep.frame().run(*task.node);
      sweep.finish(*task.node);
    } else {
      sweep.put_off(task);
    }
  }

  HostStep step;
  const std::shared_ptr<Remainder> rest =
      sweep.rest([&](const std::string& name, const Value& value) { step.results.emplace_back(name, known(value)); });
  if (rest) parametrize(todo, *rest, step);
  step.rest = rest;
  return step;
}

Stage lower(const HostStep& step) { return lower_stage(*step.rest); }

}  // namespace anybatch::onnx
