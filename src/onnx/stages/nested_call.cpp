// Turns a loop's operands into the inputs of its nested plan, and what the trips gave into its outputs.
#include <ranges>

#include "base/rows.hpp"
#include "onnx/extents/carrier.hpp"
#include "onnx/stages/body.hpp"
#include "onnx/stages/remainder.hpp"

namespace anybatch::onnx {
namespace {

using Kind = Body::Output::Kind;

bool has(const std::ranges::range auto& slots, Slot slot) { return std::ranges::count(slots, slot) > 0; }

NodeContext context_of(const Node& node, Frame& frame) {
  Operands inputs;
  for (const Slot slot : node.inputs) inputs.push_back(slot == no_slot ? Operand() : frame[slot]);
  return {node, std::move(inputs), frame};
}

/// Whether `to` is `from`, or a copy of it.
bool is_copy(const Block& block, Slot from, Slot to) {
  for (const Node& node : std::views::reverse(block.nodes)) {
    if (node.type == "Identity" && has(node.outputs, to)) to = node.inputs.at(0);
  }
  return from == to;
}

bool only_appends(const Block& block, Slot sequence, std::size_t output);

/// What a node gives that is `sequence` with any elements added to its end, if it reads it for nothing else.
Slot appended_to(const Node& node, Slot sequence) {
  const bool inserts_last = node.type == "SequenceInsert" && (node.inputs.size() < 3 || node.inputs[2] == no_slot);
  if (inserts_last || node.type == "Identity") return node.outputs.at(0);
  for (std::size_t i = 0; i < node.outputs.size(); ++i) {
    const auto appends_to_output = [&](const auto& branch) { return only_appends(*branch.second, sequence, i); };
    if (node.type == "If" && std::ranges::all_of(node.bodies, appends_to_output)) return node.outputs[i];
    if (node.type != "Loop" || 2 + i >= node.inputs.size() || node.inputs[2 + i] != sequence) continue;
    const Block& body = *node.bodies.at("body");
    if (std::ranges::count(node.reads, sequence) == 1 && only_appends(body, body.inputs.at(2 + i), 1 + i))
      return node.outputs[i];
  }
  return no_slot;
}

/// Whether all that a block does with a sequence is to add to its end, and give it as output number `output`.
bool only_appends(const Block& block, Slot sequence, std::size_t output) {
  std::vector<Slot> earlier;
  for (const Node& node : block.nodes) {
    if (std::ranges::any_of(node.reads, [&](Slot slot) { return has(earlier, slot); })) return false;
    if (!has(node.reads, sequence)) continue;
    if (has(block.outputs, sequence)) return false;
    earlier.push_back(sequence);
    sequence = appended_to(node, sequence);
  }
  return block.outputs.at(output) == sequence && std::ranges::count(block.outputs, sequence) == 1;
}

/// Whether all that the nodes do with a sequence is to take its length and its elements.
bool only_index(const Block& block, Slot sequence) {
  return std::ranges::all_of(block.nodes, [&](const Node& node) {
    const auto only_indexes = [&](const auto& body) {
      return !has(body.second->outputs, sequence) && only_index(*body.second, sequence);
    };
    return (!has(node.inputs, sequence) || node.type == "SequenceAt" || node.type == "SequenceLength") &&
           std::ranges::all_of(node.bodies, only_indexes);
  });
}

/// Whatever it cannot do is thrown as an Error, whose message is the reason.
class CallMaker {
 public:
  CallMaker(const Node& node, Frame& frame, const Remainder& todo, std::span<const Slot> cut)
      : node_(context_of(node, frame)), todo_(todo), cut_(cut), body_{todo.linked, &node}, call_{&node} {}

  NestedCall make() {
    const Node& node = node_.node();
    const std::string_view part = node.type != "If"             ? "body"
                                  : known_truth(node_.input(0)) ? "then_branch"
                                                                : "else_branch";
    const Block& block = *(body_.block = &node_.body(part));
    body_.pattern = fmt::format("{}:{}:{}", todo_.id, part, node.name);
    node.type == "If" ? branch(block) : node.type == "Loop" ? loop(block) : scan(block);
    require(node.outputs.size() <= output_count_, "its body has too few outputs");

    std::unordered_set<Slot> read(block.outputs.begin(), block.outputs.end());
    for (const Node& inner : block.nodes) read.insert(inner.reads.begin(), inner.reads.end());
    for (const Slot slot : node.reads) {
      if (read.erase(slot) > 0) capture(slot, slot);
    }
    call_.outputs.resize(body_.outputs.size());
    call_.first.body = std::make_shared<const Body>(std::move(body_));
    return std::move(call_);
  }

 private:
  void branch(const Block& block) {
    require(block.inputs.empty(), "its branch has inputs");
    call_.most_trips = 1;
    for (const Slot slot : block.outputs) {
      require(block.declared_outputs.at(output_count_).other_kind.empty(), "it gives more than tensors");
      body_.outputs.push_back({slot, Kind::last, output_count_++});
    }
  }

  void loop(const Block& block) {
    require(node_.input_count() >= 2, "it has too few inputs");
    const bool starts = !node_.has_input(1) || known_truth(node_.input(1));
    call_.most_trips = !starts ? 0 : node_.has_input(0) ? node_.known_integer(0) : INT64_MAX;
    if (!is_copy(block, block.inputs.at(1), block.outputs.at(0))) body_.condition = block.outputs[0];
    states_and_outputs(block, node_.input_count() - 2, 2, 1);
  }

  void scan(const Block& block) {
    const int64_t states = node_.input_count() - node_.count("num_scan_inputs");
    require(states >= 0, "num_scan_inputs is more than the inputs");
    states_and_outputs(block, states, 0, 0);
    for (auto i = static_cast<int>(states); i < node_.input_count(); ++i) {
      const ScanPath path = scan_input_path(node_, i - states, node_.input(i).rank());
      const int64_t length = node_.input(i).dim(path.axis);
      require(i == states || length == call_.most_trips, "the scanned inputs differ in length");
      call_.most_trips = length;
      add_input({block.inputs[i], path}, node_.node().inputs[i]);
    }
  }

  /// The states begin at these inputs and outputs of the body.
  void states_and_outputs(const Block& block, std::size_t states, std::size_t first_input, std::size_t first_output) {
    const Node& node = node_.node();
    require(block.inputs.size() == node.inputs.size() && block.outputs.size() >= first_output + states,
            "its body has the wrong number of inputs or outputs");
    std::vector<std::size_t> others;
    for (std::size_t i = 0; i < states; ++i) {
      const Slot before = block.inputs[first_input + i];
      const Slot after = block.outputs[first_output + i];
      require(node.inputs[first_input + i] != no_slot, "it carries an empty optional");
      if (is_copy(block, before, after) || !node_.read(node.inputs[first_input + i]).tensor) {
        others.push_back(i);
        continue;
      }
      add_input({before}, node.inputs[first_input + i]);
      body_.outputs.push_back({after, Kind::last, i});
    }
    body_.carried = body_.outputs.size();
    for (const std::size_t i : others) {
      const Slot start = node.inputs[first_input + i];
      const Slot before = block.inputs[first_input + i];
      const Slot after = block.outputs[first_output + i];
      if (node_.read(start).sequence && only_appends(block, before, first_output + i)) {
        body_.constants.emplace_back(before, Operand::sequence_of({}));
        body_.outputs.push_back({after, Kind::appended, i, start});
        continue;
      }
      require(is_copy(block, before, after), "it carries an optional, or does more to a sequence than append to it");
      capture(before, start);
      if (i < node.outputs.size() && node.outputs[i] != no_slot) body_.unchanged.emplace_back(start, node.outputs[i]);
    }
    for (output_count_ = states; first_output + output_count_ < block.outputs.size(); ++output_count_)
      body_.outputs.push_back({block.outputs[first_output + output_count_], Kind::stacked, output_count_});
  }

  /// What the stage before gave for a slot. Null if the host made it, or its sizes depend on the data.
  const Operand* from_stage(Slot slot) const {
    const auto found = std::ranges::find(todo_.live, slot, &std::pair<Slot, Operand>::first);
    return found != todo_.live.end() && !has(cut_, slot) ? &found->second : nullptr;
  }

  /// Lets every trip see the outer slot `source` as `slot`.
  void capture(Slot slot, Slot source) {
    const Operand& operand = node_.read(source);
    const Operand* given = from_stage(source);
    if (operand.sequence) {
      add_sequence(slot, *operand.sequence, given != nullptr && is_constant(*given));
    } else if (given != nullptr && is_constant(*given)) {
      body_.constants.emplace_back(slot, operand);
    } else if (const auto sizes = todo_.sizes.find(source); sizes != todo_.sizes.end()) {
      for (std::size_t i = 0; i < sizes->second.size(); ++i) {
        if (sizes->second[i].is_free()) call_.first.free.emplace(call_.inputs.size(), i);
      }
      add({slot}, known(operand.tensor));
      call_.first.inputs.back().value = known(operand.tensor);
    } else {
      require(static_cast<bool>(operand.tensor), "it reads an empty optional");
      add_input({slot}, source);
    }
  }

  void add_input(const Body::Input& input, Slot source) {
    const Tensor& tensor = known(node_.read(source).tensor);
    const Operand* given = from_stage(source);
    // The sizes may call for many plans, which light work would not repay.
    require(given != nullptr || tensor.size() <= 1 || multiplies(node_.node()),
            "it has no products, and reads a tensor that the host made");
    for (int axis = 0; axis < std::ssize(tensor.shape()); ++axis) {
      if (given == nullptr || given->tensor.dim(axis).is_free()) call_.first.free.emplace(call_.inputs.size(), axis);
    }
    add(input, tensor);
  }

  void add_sequence(Slot slot, const std::vector<Value>& elements, bool is_same_for_all) {
    const auto is_like_first = [&](const Value& element) { return element.type() == elements.front().type(); };
    require(!elements.empty() && std::ranges::all_of(elements, is_like_first),
            "it reads a sequence that is empty, or whose tensors differ in shape");
    require(!has(body_.block->outputs, slot) && only_index(*body_.block, slot),
            "it does more with a sequence than take its elements");
    std::vector<Tensor> tensors(elements.size());
    std::ranges::transform(elements, tensors.begin(), known);
    if (is_same_for_all) {
      body_.constants.emplace_back(slot, constant(stack(tensors)));
    } else {
      call_.first.free.emplace(call_.inputs.size(), 0);
      add({slot}, stack(tensors));
    }
  }

  void add(const Body::Input& input, const Tensor& tensor) {
    body_.inputs.push_back(input);
    call_.first.inputs.push_back({{tensor.dtype(), tensor.shape()}});
    call_.inputs.push_back(tensor);
  }

  const NodeContext node_;
  const Remainder& todo_;
  std::span<const Slot> cut_;
  Body body_;
  NestedCall call_;
  std::size_t output_count_ = 0;
};

}  // namespace

NestedCall nested_call(const Node& node, Frame& frame, const Remainder& todo, std::span<const Slot> cut) {
  try {
    return CallMaker(node, frame, todo, cut).make();
  } catch (const std::out_of_range&) {
    return {&node, "a list of it is too short"};
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::bad_model) throw;
    return {&node, error.message()};
  }
}

void assign_outputs(const NestedCall& call, Frame& frame) {
  const Node& node = *call.node;
  const Body& body = *call.first.body;
  const NodeContext context = context_of(node, frame);
  for (const auto& [input, output] : body.unchanged) frame[output] = frame[input];
  for (std::size_t i = 0, stacked = 0; i < body.outputs.size(); ++i) {
    const Body::Output& output = body.outputs[i];
    Operand result;
    if (output.kind == Kind::appended) {
      std::vector<Value> elements = *frame[output.start].sequence;
      for (const Tensor& element : call.outputs[i]) elements.push_back(constant(element));
      result = Operand::sequence_of(std::move(elements));
    } else if (output.kind == Kind::stacked) {
      const Value all = constant(stack(call.outputs[i]));
      result = node.type == "Scan" ? scan_output(context, stacked++, all) : all;
    } else {
      result = constant(call.outputs[i].back());
    }
    if (output.position < node.outputs.size() && node.outputs[output.position] != no_slot)
      frame[node.outputs[output.position]] = std::move(result);
  }
}

}  // namespace anybatch::onnx
