// Lowering folds all arithmetic on shapes, so the core graph no longer shows which sizes came from free ones. This
// goes through the ONNX nodes instead. Operators that clamp, round or divide a size have a rule. Any other changes an
// axis whenever one that it is made from grows, so its own lowering tells which those are.
#include "onnx/free_sizes.hpp"

#include <algorithm>
#include <set>

#include "onnx/limits.hpp"
#include "onnx/node_context.hpp"

namespace anybatch::onnx {
namespace {

using Marks = std::vector<Follows>;

/// A constant with more elements has one mark for them all.
constexpr int64_t most_marked_elements = 2 * int64_t{max_rank};

Follows worst_of(const Marks& marks) { return marks.empty() ? Follows::no : std::ranges::max(marks); }

/// What in one slot follows the free sizes.
struct Dependence {
  Marks axes;
  Marks elements;  ///< A mark for each element, or one for all, or none.

  Follows element(std::size_t i) const { return i < elements.size() ? elements[i] : worst_of(elements); }
  Follows any() const { return std::max(worst_of(axes), worst_of(elements)); }
};

bool is_elementwise(const Node& node) {
  const auto is_own = [&](const Operator& op) { return &op == node.op; };
  return node.type != "BitCast" && std::ranges::any_of(families().front().operators, is_own);
}

bool is_window(const Node& node) {
  static const std::set<std::string_view> types{"AveragePool", "Conv",   "ConvInteger", "ConvTranspose",
                                                "FusedConv",   "LpPool", "MaxPool",     "QLinearAveragePool",
                                                "QLinearConv"};
  return types.contains(node.type) && !node.callable && !node.attributes.contains("channels_last");
}

bool moves_elements(const Node& node) {
  static const std::set<std::string_view> types{"Concat", "Gather",  "Identity",  "Reshape",  "Slice",
                                                "Split",  "Squeeze", "Transpose", "Unsqueeze"};
  return types.contains(node.type);
}

class SizeFollower {
 public:
  explicit SizeFollower(const LinkedModel& linked) : frame_(linked), trial_(linked), found_(linked.slots.size()) {}

  void start(Slot slot, const Value& value, Marks axes) {
    frame_[slot] = value;
    found_[slot].axes = std::move(axes);
  }

  /// Passes over the nodes that a stage puts off, and all that hangs on them.
  void lower(const Node& node) {
    if (!std::ranges::all_of(node.reads, [&](Slot slot) { return frame_[slot].tensor || frame_[slot].sequence; }))
      return;
    try {
      frame_.run(node);
    } catch (const NeedsValue& need) {
      if (need.outputs.size() != 1 || node.outputs.front() == no_slot) return;
      frame_[node.outputs.front()] = input(need.outputs.front());
    } catch (const Error&) {
      return;  // No output needs this node, or the stage would have failed too.
    }
    follow(node);
  }

  const Marks& axes_of(Slot slot) const { return found_[slot].axes; }

 private:
  const Value& operand(const Node& node, int i) { return frame_[node.inputs.at(i)].tensor; }
  const Dependence& of_operand(const Node& node, int i) const { return found_[node.inputs.at(i)]; }

  static bool decides_shape(const Node& node, int i) { return std::ranges::count(node.op->shape_inputs, i) > 0; }

  void follow(const Node& node) {
    Follows any = Follows::no;
    for (const Slot slot : node.reads) any = std::max(any, found_[slot].any());
    if (any != Follows::no && node.type == "If" && of_operand(node, 0).any() == Follows::no) return follow_branch(node);
    const Follows sizes = any == Follows::no ? any : sizes_read(node);
    const bool has_rule = is_elementwise(node) || is_window(node) || node.op == find_operator("", "Reshape");
    const bool grown = sizes != Follows::no && !has_rule && node.bodies.empty() && try_grown(node);
    for (const Slot slot : node.outputs) {
      if (slot == no_slot) continue;
      const Value& result = frame_[slot].tensor;
      Marks& axes = found_[slot].axes = Marks(result ? result.rank() : 1, std::min(sizes, Follows::perhaps));
      if (!result || sizes == Follows::no) continue;
      if (has_rule) axes = axes_by_rule(node, result);
      if (grown) axes = axes_that_grew(node, slot, sizes);
    }
    if (any != Follows::no) follow_elements(node, any);
  }

  void follow_branch(const Node& node) {
    const Block& body = *node.bodies.at(known_truth(operand(node, 0)) ? "then_branch" : "else_branch");
    for (const Node& inner : body.nodes) follow(inner);
    for (std::size_t i = 0; i < node.outputs.size(); ++i) {
      if (node.outputs[i] != no_slot) found_[node.outputs[i]] = found_[body.outputs[i]];
    }
  }

  /// The worst of all that the sizes of a node's results can be made from.
  Follows sizes_read(const Node& node) const {
    Follows worst = Follows::no;
    for (const Slot slot : node.reads) {
      worst = std::max(worst, node.bodies.empty() ? worst_of(found_[slot].axes) : found_[slot].any());
    }
    for (const int i : node.op->shape_inputs) {
      if (i < std::ssize(node.inputs) && node.inputs[i] != no_slot) worst = std::max(worst, of_operand(node, i).any());
    }
    return worst;
  }

  Marks axes_by_rule(const Node& node, const Value& result) {
    if (is_elementwise(node)) return broadcast_axes(node, result);
    if (node.type == "Reshape") return reshaped_axes(node, result);
    Marks axes = of_operand(node, 0).axes;
    if (node.type.find("Conv") != std::string::npos) {
      const Follows filters = worst_of(of_operand(node, node.type == "QLinearConv" ? 3 : 1).axes);
      for (Follows& axis : axes) axis = std::max(axis, filters);
      axes.at(1) = filters;
    }
    return axes;
  }

  /// An operand of a fixed size above 1 settles an axis.
  Marks broadcast_axes(const Node& node, const Value& result) {
    Marks axes(result.rank(), Follows::no);
    for (int back = 1; back <= result.rank(); ++back) {
      Follows& axis = axes[result.rank() - back];
      for (const Slot slot : node.reads) {
        const Value& x = frame_[slot].tensor;
        if (!x || x.rank() < back || (node.type == "CastLike" && slot != node.reads.front())) continue;
        const Follows own = found_[slot].axes.at(x.rank() - back);
        axis = own == Follows::no && x.dim(-back) > 1 ? own : std::max(axis, own);
        if (own == Follows::no && x.dim(-back) > 1) break;
      }
    }
    return axes;
  }

  Marks reshaped_axes(const Node& node, const Value& result) {
    const Marks& before = of_operand(node, 0).axes;
    const std::vector<int64_t> asked = known_integers(operand(node, 1));
    Marks axes(asked.size());
    for (std::size_t i = 0; i < asked.size(); ++i) {
      axes[i] = asked[i] == 0 && i < before.size() ? before[i] : of_operand(node, 1).element(i);
    }
    const auto rest = std::ranges::find(asked, -1);
    if (rest == asked.end()) return axes;
    const auto free_part = [](const Shape& shape, const Marks& marks) {
      int64_t size = 1;
      for (std::size_t i = 0; i < shape.size(); ++i) size *= marks[i] == Follows::no ? 1 : shape[i];
      return size;
    };
    // What is left is fixed where the other axes take up all the free sizes, as in [length, heads, 64] to [length, -1].
    const int64_t taken = free_part(result.shape(), axes);
    const bool cancels = taken > 1 && taken == free_part(operand(node, 0).shape(), before);
    axes[rest - asked.begin()] = cancels ? Follows::no : std::max(worst_of(before), worst_of(axes));
    return axes;
  }

  /// Lowers the node into the trial frame with each free size s as 2 s + 1. False if it does not take those.
  bool try_grown(const Node& node) {
    for (int i = 0; i < std::ssize(node.inputs); ++i) {
      const Slot slot = node.inputs[i];
      if (slot == no_slot) continue;
      const Dependence& found = found_[slot];
      const Value& x = frame_[slot].tensor;
      if (!x || (decides_shape(node, i) && x.constant() == nullptr)) return false;
      trial_[slot] = frame_[slot];
      if (decides_shape(node, i) && found.any() != Follows::no) {
        if (worst_of(found.axes) != Follows::no) return false;
        trial_[slot] = x + (x + 1) * cast(min(marks_as_tensor(slot), 1), x.dtype());
      } else if (worst_of(found.axes) != Follows::no) {
        Shape shape = x.shape();
        for (int axis = 0; axis < x.rank(); ++axis)
          shape[axis] += found.axes[axis] == Follows::no ? 0 : shape[axis] + 1;
        trial_[slot] = input({x.dtype(), shape});
      }
    }
    return run_trial(node);
  }

  bool run_trial(const Node& node) {
    try {
      trial_.run(node);
    } catch (const NeedsValue& need) {
      if (need.outputs.size() != 1 || node.outputs.front() == no_slot) return false;
      trial_[node.outputs.front()] = input(need.outputs.front());
    } catch (const Error&) {
      return false;
    }
    return true;
  }

  Marks axes_that_grew(const Node& node, Slot slot, Follows sizes) {
    const Value& result = frame_[slot].tensor;
    const Value& grown = trial_[slot].tensor;
    Marks axes(result.rank(), Follows::perhaps);
    if (!grown || grown.rank() != result.rank()) return axes;
    for (int axis = 0; axis < result.rank(); ++axis) {
      axes[axis] = grown.dim(axis) == result.dim(axis) ? Follows::no : sizes;
      // A slice is cut short where its tensor is, unless it picks one position.
      if (node.type == "Slice" && axes[axis] == Follows::no && result.dim(axis) != 1) {
        axes[axis] = std::min(of_operand(node, 0).axes[axis], Follows::perhaps);
      }
    }
    return axes;
  }

  Value marks_as_tensor(Slot slot) {
    const Value& x = frame_[slot].tensor;
    std::vector<int64_t> marks(x.size());
    for (std::size_t i = 0; i < marks.size(); ++i) marks[i] = static_cast<int64_t>(found_[slot].element(i));
    return reshape(integers(marks), x.shape());
  }

  /// Only constants can decide shapes, and those are what `Shape` gives and what is computed from that.
  void follow_elements(const Node& node, Follows any) {
    const auto is_small = [&](Slot slot) {
      const Value& x = frame_[slot].tensor;
      return x && x.is_constant() && x.size() <= most_marked_elements && worst_of(found_[slot].axes) == Follows::no;
    };
    const bool by_element = std::ranges::all_of(node.reads, is_small);
    const bool moved = by_element && moves_elements(node) && try_moving_marks(node);
    for (const Slot slot : node.outputs) {
      if (slot == no_slot || (frame_[slot].tensor && !frame_[slot].tensor.is_constant())) continue;
      Marks& elements = found_[slot].elements = {any};
      if (node.type == "Shape") {
        elements = of_operand(node, 0).axes;
        const int64_t rank = std::ssize(elements);
        const int64_t start = NodeContext(node, {}, frame_).integer("start", 0);
        elements.erase(elements.begin(),
                       elements.begin() + std::clamp<int64_t>(start < 0 ? start + rank : start, 0, rank));
        elements.resize(frame_[slot].tensor.size());
      } else if (moved) {
        elements = marks_in(trial_[slot].tensor);
      } else if (by_element && is_elementwise(node)) {
        Value worst = marks_as_tensor(node.reads.front());
        for (const Slot read : node.reads) worst = max(worst, marks_as_tensor(read));
        elements = marks_in(worst);
      }
    }
  }

  /// Runs the node in the trial frame on the marks of its data.
  bool try_moving_marks(const Node& node) {
    for (const Slot slot : node.reads) {
      const bool is_data = slot == node.reads.front() || node.type == "Concat";
      if (!is_data && found_[slot].any() != Follows::no) return false;
      trial_[slot] = is_data ? Operand(marks_as_tensor(slot)) : frame_[slot];
    }
    return run_trial(node);
  }

  static Marks marks_in(const Value& tensor) {
    Marks marks;
    for (const int64_t mark : known_integers(tensor)) marks.push_back(static_cast<Follows>(mark));
    return marks;
  }

  Frame frame_;
  Frame trial_;
  std::vector<Dependence> found_;
};

}  // namespace

std::vector<Marks> follow_free_sizes(const Model& model, std::span<const StageInput> inputs,
                                     std::span<const Marks> free_axes) {
  const LinkedModel& linked = *model.linked();
  SizeFollower follower(linked);
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const std::optional<Tensor>& value = inputs[i].value;
    follower.start(linked.main.inputs[i], value ? constant(*value) : input(inputs[i].type), free_axes[i]);
  }
  for (const Node& node : linked.main.nodes) follower.lower(node);
  std::vector<Marks> outputs;
  outputs.reserve(linked.main.outputs.size());
  for (const Slot slot : linked.main.outputs) outputs.push_back(follower.axes_of(slot));
  return outputs;
}

}  // namespace anybatch::onnx
