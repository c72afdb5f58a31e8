#pragma once

#include <algorithm>

#include "onnx/node_context.hpp"
#include "onnx/stages.hpp"

// What lowering a stage and running a host step share: the nodes that are left, and a sweep over them.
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
  /// The live slots that hold feature maps which the host only passes on. Their parameters are channels-last.
  std::vector<Slot> passed_on;
  /// After a stage, the live slots that hold nothing but sizes, some of them free.
  std::map<Slot, Sizes> sizes;
  /// In a nested plan a host step finishes all that is left. A result may be a sequence there, whose elements are given
  /// in order, as "NAME.000000" and so on.
  bool is_body = false;
  /// After a stage: tells it from what any other lowering left.
  std::uint64_t id = 0;
  /// After a host step, where each of its counts is: along an axis of a parameter, or an element of a constant.
  std::vector<std::pair<Value, int64_t>> counts;
};

/// The nodes of `block` that the results depend on.
std::vector<Remainder::Task> tasks_for(const Remainder& todo, const Block& block);
Stage lower_stage(const Remainder& todo, Counting counting);

inline bool is_constant(const Operand& operand) {
  const auto constant = [](const Value& value) { return value.is_constant(); };
  return operand.sequence ? std::ranges::all_of(*operand.sequence, constant)
                          : !operand.tensor || constant(operand.tensor);
}

inline Operand with_tensors(const Operand& operand, const std::function<Value(const Value&)>& replace) {
  if (!operand.sequence) return operand.tensor ? Operand(replace(operand.tensor)) : Operand();
  std::vector<Value> elements;
  for (const Value& element : *operand.sequence) elements.push_back(replace(element));
  return Operand::sequence_of(std::move(elements));
}

/// One sweep over the tasks that are left, which finishes some of them.
class Sweep {
 public:
  explicit Sweep(const Remainder& before, Frame::Lowering lowering = {})
      : before_(before),
        frame_(*before.linked, std::move(lowering)),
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
  bool is_read(Slot slot) const { return slot != no_slot && readers_[slot] > 0; }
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
    auto rest = std::make_shared<Remainder>(Remainder{before_.linked, tasks_});
    rest->is_body = before_.is_body;
    for (const auto& [name, slot] : before_.results) {
      if (!is_ready(slot)) {
        rest->results.emplace_back(name, slot);
        continue;
      }
      const Operand& result = frame_[slot];
      if (result.tensor) {
        deliver(name, result.tensor);
      } else if (!before_.is_body) {
        throw unsupported("output '{}' is not a tensor, and only those are supported", name);
      }
      for (std::size_t i = 0; result.sequence && i < result.sequence->size(); ++i)
        deliver(fmt::format("{}.{:06}", name, i), (*result.sequence)[i]);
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

  /// What another sweep starts from, to try the tasks that were put off in another way.
  Remainder unfinished() {
    Remainder again{before_.linked, tasks_, before_.results, {}, before_.parameters};
    again.is_body = before_.is_body;
    for (Slot slot = 0; slot < std::ssize(ready_); ++slot) {
      if (is_ready(slot) && is_read(slot)) again.live.emplace_back(slot, frame_[slot]);
    }
    return again;
  }

 private:
  const Remainder& before_;
  Frame frame_;
  std::vector<bool> ready_;
  std::vector<int> readers_;
  std::vector<Remainder::Task> tasks_;
};

}  // namespace anybatch::onnx
