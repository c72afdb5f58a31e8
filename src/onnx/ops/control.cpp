#include "onnx/ops/control.hpp"

#include <algorithm>

#include "builder/size_arithmetic.hpp"
#include "onnx/ops/common.hpp"

namespace anybatch::onnx {
namespace {

bool varies(const Operand& operand) {
  const auto unknown = [](const Value& value) { return value && value.constant() == nullptr; };
  return unknown(operand.tensor) || (operand.sequence && std::ranges::any_of(*operand.sequence, unknown));
}

Operands operands_between(const NodeContext& node, int first, int last) {
  Operands operands;
  for (int i = first; i < last; ++i) operands.push_back(node.operand(i));
  return operands;
}

/// Iterates a loop's body. Its first outputs are the loop-carried state, and the others are collected.
class Trips {
 public:
  Trips(const NodeContext& node, Operands start) : state(std::move(start)), node_(node), body_(node.body("body")) {
    require(body_.outputs.size() >= state.size(), "the body has too few outputs");
    collected.resize(body_.outputs.size() - state.size());
  }

  void run(const Operands& arguments) {
    Operands results = node_.run(body_, arguments, count);
    if (++count > max_unrolled_trips && std::ranges::any_of(results, varies)) throw NeedsValue();
    for (std::size_t i = 0; i < collected.size(); ++i) {
      require(static_cast<bool>(results[state.size() + i].tensor), "only tensors can be collected");
      collected[i].push_back(results[state.size() + i].tensor);
    }
    results.resize(state.size());
    state = std::move(results);
  }

  /// Collected output i, with the trips along its first axis. With no trip, the body's declaration gives its type.
  Value stacked(std::size_t i) const {
    if (count > 0) return stack(collected[i], 0);
    const ValueInfoProto& declared = body_.declared_outputs[state.size() + i];
    Shape shape{0};
    for (const Dim& dim : declared.dims.value_or(std::vector<Dim>())) shape.push_back(dim.size.value_or(0));
    return full(declared.type_code == 0 ? DType::f32 : dtype_from_code(declared.type_code), shape, 0);
  }

  Operands state;
  std::vector<std::vector<Value>> collected;
  int64_t count = 0;

 private:
  const NodeContext& node_;
  const Block& body_;
};

Operands lower_if(const NodeContext& node) {
  return node.run(node.body(known_truth(node.input(0)) ? "then_branch" : "else_branch"), {});
}

Operands lower_loop(const NodeContext& node) {
  if (has_free_limit(node)) throw FreeLength();
  const int64_t limit = node.has_input(0) ? node.known_integer(0) : INT64_MAX;
  Operands start = operands_between(node, 2, node.input_count());
  start.insert(start.begin(), node.has_input(1) ? node.input(1) : scalar(DType::boolean, 1));
  Trips trips(node, std::move(start));
  while (trips.count < limit && known_truth(trips.state.front().tensor)) {
    Operands arguments = trips.state;
    arguments.insert(arguments.begin(), as_declared(node.body("body"), 0, integers({trips.count})));
    arguments[1] = as_declared(node.body("body"), 1, arguments[1].tensor);
    trips.run(arguments);
  }
  Operands results(trips.state.begin() + 1, trips.state.end());
  for (std::size_t i = 0; i < trips.collected.size(); ++i) results.emplace_back(trips.stacked(i));
  return results;
}

int64_t scan_setting(const NodeContext& scan, std::string_view name, std::size_t i) {
  return scan.has(name) ? scan.integers(name).at(i) : 0;
}

Operands scan(const NodeContext& node, Operands operands) {
  const auto scanned_count = static_cast<std::size_t>(node.count("num_scan_inputs"));
  require(scanned_count <= operands.size(), "num_scan_inputs is more than the inputs");
  std::vector<Value> scanned;
  for (std::size_t i = 0; i < scanned_count; ++i) {
    const Value& x = operands[operands.size() - scanned_count + i].tensor;
    require(static_cast<bool>(x), "only tensors can be scanned");
    const auto [axis, is_backwards] = scan_input_path(node, i, x.rank());
    const Value moved = move_axis(x, axis, 0);
    scanned.push_back(is_backwards ? reversed(moved, 0) : moved);
    require(moved.dim(0) == scanned.front().dim(0), "the scanned inputs differ in length");
  }
  if (scanned.front().dim(0).is_free() && node.opset() >= 9) throw FreeLength();
  operands.resize(operands.size() - scanned_count);
  Trips trips(node, std::move(operands));
  while (trips.count < scanned.front().dim(0)) {
    Operands arguments = trips.state;
    for (const Value& x : scanned) arguments.emplace_back(pick(x, 0, trips.count));
    trips.run(arguments);
  }
  Operands results = trips.state;
  for (std::size_t i = 0; i < trips.collected.size(); ++i) results.emplace_back(scan_output(node, i, trips.stacked(i)));
  return results;
}

Operands lower_scan(const NodeContext& node) {
  if (node.opset() >= 9) return scan(node, operands_between(node, 0, node.input_count()));
  // Opset 8 scans each row of a batch separately.
  if (node.has_input(0)) throw unsupported("the input sequence_lens is not supported");
  std::vector<std::vector<Value>> rows(node.output_count());
  require(node.input(1).dim(0) > 0, "the batch is empty");
  for (int64_t row = 0; row < node.input(1).dim(0); ++row) {
    Operands operands;
    for (const Value& x : node.inputs(1)) operands.emplace_back(pick(x, 0, row));
    const Operands results = scan(node, std::move(operands));
    for (std::size_t i = 0; i < rows.size(); ++i) {
      require(static_cast<bool>(results.at(i).tensor), "only tensors can be collected");
      rows[i].push_back(results[i].tensor);
    }
  }
  Operands results;
  for (const std::vector<Value>& parts : rows) results.emplace_back(stack(parts, 0));
  return results;
}

Operands sequence_of(std::vector<Value> elements) { return {Operand::sequence_of(std::move(elements))}; }

Operands lower_sequence_map(const NodeContext& node) {
  Trips trips(node, {});
  while (trips.count < std::ssize(node.sequence(0))) {
    Operands arguments = operands_between(node, 0, node.input_count());
    for (Operand& argument : arguments) {
      if (argument.sequence) argument = Operand(argument.sequence->at(trips.count));
    }
    trips.run(arguments);
  }
  Operands results;
  for (const std::vector<Value>& elements : trips.collected) results.push_back(Operand::sequence_of(elements));
  return results;
}

/// The position in the sequence that input i gives, and by default `last`, which is also the last that is allowed.
int64_t position(const NodeContext& node, int i, int64_t last) {
  const int64_t size = std::ssize(node.sequence(0));
  const int64_t given = node.has_input(i) ? node.known_integer(i) : last;
  if (given < -size || given > last) throw invalid("position {} is outside a sequence of {}", given, size);
  return given < 0 ? given + size : given;
}

// A nested plan is given a sequence as one tensor, with the elements along its first axis.
Value lower_sequence_length(const NodeContext& node) {
  return size_as(DType::i64, node.operand(0).tensor ? node.input(0).dim(0) : Size(node.sequence(0).size()));
}

Value lower_sequence_at(const NodeContext& node) {
  if (const Value& all = node.operand(0).tensor) return gather(all, wrap_indices(node.scalar_input(1), all.dim(0)), 0);
  return node.sequence(0).at(position(node, 1, std::ssize(node.sequence(0)) - 1));
}

Operands lower_sequence_insert(const NodeContext& node) {
  std::vector<Value> elements = node.sequence(0);
  elements.insert(elements.begin() + position(node, 2, std::ssize(elements)), node.input(1));
  return sequence_of(std::move(elements));
}

Operands lower_sequence_erase(const NodeContext& node) {
  std::vector<Value> elements = node.sequence(0);
  elements.erase(elements.begin() + position(node, 1, std::ssize(elements) - 1));
  return sequence_of(std::move(elements));
}

Value lower_concat_from_sequence(const NodeContext& node) {
  const std::vector<Value>& elements = node.sequence(0);
  require(!elements.empty(), "the sequence is empty");
  const int rank = elements.front().rank();
  return node.flag("new_axis") ? stack(elements, node.axis(rank + 1)) : concat(elements, node.axis(rank));
}

Operands lower_split_to_sequence(const NodeContext& node) {
  const Value& x = node.input(0);
  const int axis = node.axis(x.rank(), 0);
  if (node.has_input(1) && node.input(1).rank() > 0) return sequence_of(split(x, axis, node.known_integers(1)));
  const int64_t length = node.has_input(1) ? node.known_integer(1) : 1;
  require(length > 0, "the length of a part must be positive");
  // Single rows are for a loop to go through, and this one will not be unrolled.
  if (length == 1 && x.dim(axis).is_free()) throw FreeLength();
  if (length == 1 && x.dim(axis) > max_unrolled_trips) node.need_all_values();
  // ONNX ignores keepdims beside a length, but PyTorch writes unbind so, and ONNX Runtime heeds it.
  const bool keeps_axis = length > 1 || node.flag("keepdims", true);
  std::vector<Value> parts;
  for (int64_t first = 0; first < x.dim(axis); first += length) {
    parts.push_back(keeps_axis ? slice(x, axis, first, std::min<Size>(length, x.dim(axis) - first))
                               : pick(x, axis, first));
  }
  return sequence_of(std::move(parts));
}

Operands lower_optional_get(const NodeContext& node) {
  require(node.has_input(0), "the optional is empty");
  return {node.operand(0)};
}

}  // namespace

bool has_free_limit(const NodeContext& loop) {
  const std::optional<Sizes> limit = loop.has_input(0) ? sizes_in(loop.input(0)) : std::nullopt;
  return limit && is_free(*limit);
}

Value as_declared(const Block& body, int i, const Value& x) {
  const auto& dims = body.declared_inputs.at(i).dims;
  return reshape(x, dims && !dims->empty() ? Shape{1} : Shape{});
}

ScanPath scan_input_path(const NodeContext& scan, std::size_t i, int rank) {
  return {checked_axis(scan_setting(scan, "scan_input_axes", i), rank),
          scan_setting(scan, scan.opset() >= 9 ? "scan_input_directions" : "directions", i) != 0};
}

Value scan_output(const NodeContext& scan, std::size_t i, const Value& x) {
  const int axis = checked_axis(scan_setting(scan, "scan_output_axes", i), x.rank());
  return move_axis(scan_setting(scan, "scan_output_directions", i) != 0 ? reversed(x, 0) : x, 0, axis);
}

Operators control_operators() {
  using N = const NodeContext&;
  constexpr Trait none = Trait::none;
  return {
      {"ConcatFromSequence", lower_concat_from_sequence, "axis new_axis"},
      {"If", lower_if, "else_branch then_branch", none, {0}},
      {"Loop", lower_loop, "body", none, {0, 1}},
      {"Optional", +[](N n) { return Operands{n.has_input(0) ? n.operand(0) : Operand()}; }, "type"},
      {"OptionalGetElement", lower_optional_get},
      {"OptionalHasElement", +[](N n) { return scalar(DType::boolean, n.has_input(0) ? 1 : 0); }},
      {"Scan", lower_scan,
       "body directions num_scan_inputs scan_input_axes scan_input_directions scan_output_axes scan_output_directions"},
      {"SequenceAt", lower_sequence_at, "", none, {1}},
      {"SequenceConstruct", +[](N n) { return sequence_of(n.inputs()); }},
      {"SequenceEmpty", +[](N /*node*/) { return sequence_of({}); }, "dtype"},
      {"SequenceErase", lower_sequence_erase, "", none, {1}},
      {"SequenceInsert", lower_sequence_insert, "", none, {2}},
      {"SequenceLength", lower_sequence_length},
      {"SequenceMap", lower_sequence_map, "body"},
      {"SplitToSequence", lower_split_to_sequence, "axis keepdims", none, {1}},
  };
}

}  // namespace anybatch::onnx
