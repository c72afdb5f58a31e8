#include "onnx/stages/host_step.hpp"

#include <fmt/format.h>

namespace anybatch::onnx {
namespace {

/// A node with this many multiply-adds repays a device stage, which costs copies and a plan.
constexpr double heavy_work = 1 << 21;

/// Turns one sample's own tensors, in what a host step has left, into the parameters of the next stage. Those that
/// decide shapes stay constants, and join the pattern.
class Parametrizer {
 public:
  /// `passed_on` has the tensors of the slots that the step did not read.
  Parametrizer(const Remainder& before, const std::map<Slot, Tensor>& passed_on, Remainder& rest, HostStep& step)
      : passed_on_(passed_on), rest_(rest), step_(step), earlier_(before.live.begin(), before.live.end()) {
    step.pattern = fmt::format("{}:", before.id);
    for (const Remainder::Task& task : rest.tasks)
      step.pattern += fmt::format("{},", task.node - rest.linked->main.nodes.data());
  }

  void run() {
    for (auto& [slot, operand] : rest_.live) {
      if (is_same_for_all(slot)) continue;
      step_.pattern += operand.sequence ? "|sequence" : "|";
      const bool is_sequence = operand.sequence != nullptr;
      operand = with_tensors(operand, [&, slot = slot](const Value& value) { return carry(slot, value, is_sequence); });
    }
    for (const Value& decider : deciders_) note_elements(decider);
  }

 private:
  bool is_same_for_all(Slot slot) const { return earlier_.contains(slot) && is_constant(earlier_.at(slot)); }

  /// The stage before knew which sizes are free of what it gave. Of what the host made, the first is taken to be. One
  /// sequence or picture may have its channels first or last, so there all are, and the trace pins the channels.
  bool is_count(Slot slot, const Shape& shape, int axis) const {
    if (shape[axis] <= 1) return false;
    if (const auto given = earlier_.find(slot); given != earlier_.end() && given->second.tensor)
      return given->second.tensor.dim(axis).is_free();
    return axis == 0 || shape[0] == 1;
  }

  Value carry(Slot slot, const Value& value, bool is_sequence) {
    const SlotInfo& info = rest_.linked->slots[slot];
    const bool is_passed_on = passed_on_.contains(slot);
    const Tensor& tensor = is_passed_on ? passed_on_.at(slot) : known(value);
    if (is_passed_on) {
      rest_.passed_on.push_back(slot);
    } else if (tensor.size() == 0 || (info.decides_shape && tensor.size() <= max_decider_size)) {
      step_.pattern += "=" + to_string(value.type());
      return deciders_.emplace_back(constant(tensor));  // Of its own, since another slot may hold the same value.
    }
    const Value parameter = rest_.parameters.emplace_back(input({tensor.dtype(), tensor.shape()}));
    parameter.label(is_sequence ? "" : info.name, info.name);
    step_.next_inputs.push_back(tensor);
    step_.pattern += fmt::format(";{}", name_of(tensor.dtype()));
    for (int axis = 0; axis < parameter.rank(); ++axis)
      note(parameter, axis, tensor.shape()[axis], is_count(slot, tensor.shape(), axis));
    return parameter;
  }

  /// An element that equals a count probably is one. The trace finds out which.
  void note_elements(const Value& decider) {
    step_.pattern += '=';
    if (decider.dtype() != DType::i64 && decider.dtype() != DType::i32) {
      for (const std::byte byte : known(decider).bytes())
        step_.pattern += fmt::format("{:02x}", static_cast<int>(byte));
      return;
    }
    for (int64_t i = 0; const int64_t element : known_integers(decider))
      note(decider, i++, element, std::ranges::count(step_.counts, element) > 0);
  }

  void note(const Value& value, int64_t place, int64_t number, bool is_count) {
    step_.pattern += is_count ? " n" : fmt::format(" {}", number);
    if (!is_count) return;
    rest_.counts.emplace_back(value, place);
    step_.counts.push_back(number);
  }

  const std::map<Slot, Tensor>& passed_on_;
  Remainder& rest_;
  HostStep& step_;
  std::map<Slot, Operand> earlier_;
  std::vector<Value> deciders_;
};

}  // namespace

HostRun::HostRun(const Stage& stage, std::span<const Tensor> inputs, std::span<const Tensor> outputs)
    : todo_(*stage.rest), sweep_(todo_) {
  ValueMap<std::size_t> sources;
  for (std::size_t i = 0; i < todo_.parameters.size(); ++i) sources[todo_.parameters[i]] = todo_.sources[i];
  const auto argument = [&](const Value& parameter) {
    const std::size_t source = sources.at(parameter);
    ensure(source < inputs.size() + outputs.size(), "a host step is given all of its stage's tensors");
    return source < inputs.size() ? inputs[source] : outputs[source - inputs.size()];
  };
  const auto bind = [&](const Value& value) { return value.is_constant() ? value : constant(argument(value)); };
  for (const auto& [slot, operand] : todo_.live) {
    if (std::ranges::count(todo_.passed_on, slot) > 0) {
      passed_on_[slot] = argument(operand.tensor);
    } else if (!is_constant(operand)) {
      sweep_.frame()[slot] = with_tensors(operand, bind);
    }
    const auto cuts_it = [&, &tensor = operand.tensor](const Stage::Cut& cut) {
      return sources.contains(tensor) && sources.at(tensor) == inputs.size() + cut.output;
    };
    if (operand.tensor && std::ranges::any_of(stage.cuts, cuts_it)) cut_.push_back(slot);
  }
}

NestedCall* HostRun::advance() {
  Frame& frame = sweep_.frame();
  for (; next_ < todo_.tasks.size(); ++next_) {
    const Remainder::Task& task = todo_.tasks[next_];
    const Node& node = *task.node;
    const bool can_run =
        sweep_.can_run(node) && std::ranges::none_of(node.reads, [&](Slot slot) { return passed_on_.contains(slot); });
    if (can_run && can_nest(node)) {
      if (!nested_) return &nested_.emplace(nested_call(node, frame, todo_, cut_));
      nested_->trips > 0 ? assign_outputs(*nested_, frame) : frame.run(node);
      nested_.reset();
    } else if (can_run && (task.needs_host || todo_.is_body || frame.work_of(node) < heavy_work)) {
      frame.run(node);
    } else {
      sweep_.put_off(task);
      continue;
    }
    sweep_.finish(node);
  }
  return nullptr;
}

void HostRun::fetch(const std::function<Tensor(const Tensor&)>& to_host) {
  const NestedCall& call = nested_.value();
  std::vector<Slot> slots;
  if (call.trips == 0) {
    slots = call.node->reads;
  } else {
    for (const auto& [input, output] : call.first.body->unchanged) {
      if (sweep_.is_read(output)) slots.push_back(input);
    }
  }
  for (const Slot slot : slots) {
    Operand& operand = sweep_.frame()[slot];
    if (operand.tensor && !operand.tensor.lazy() && known(operand.tensor).memory() == Memory::gpu)
      operand = constant(to_host(known(operand.tensor)));
  }
}

HostStep HostRun::finish() {
  HostStep step;
  const std::shared_ptr<Remainder> rest =
      sweep_.rest([&](const std::string& name, const Value& value) { step.results.emplace_back(name, known(value)); });
  if (rest) Parametrizer(todo_, passed_on_, *rest, step).run();
  step.rest = rest;
  return step;
}

}  // namespace anybatch::onnx
