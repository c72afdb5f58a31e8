// Lowers one trip of a body as a stage.
#include "onnx/stages/body.hpp"

#include "base/sizes/trace.hpp"
#include "builder/functions.hpp"
#include "onnx/extents/carrier.hpp"
#include "onnx/stages/remainder.hpp"

namespace anybatch::onnx {
namespace {

/// The shape of an input, or its elements if it has a value.
Shape numbers_of(const StageInput& input) {
  return input.value ? known_integers(constant(*input.value)) : Shape(input.type.shape);
}

/// Sizes of 0 and 1 stay numbers, since broadcasting and empty tensors would pin them at once.
bool is_count(const Trip& trip, const Trip::Place& place, int64_t number) {
  return number > 1 && trip.free.contains(place);
}

/// The numbers of each input, with symbols for the counts.
std::vector<Sizes> traced_numbers(const Trip& trip, SizeTrace* trace) {
  std::vector<Sizes> all;
  for (std::size_t i = 0, symbols = 0; i < trip.inputs.size(); ++i) {
    const Shape numbers = numbers_of(trip.inputs[i]);
    Sizes& sizes = all.emplace_back(numbers);
    for (std::size_t k = 0; trace != nullptr && k < numbers.size(); ++k) {
      if (is_count(trip, {i, k}, numbers[k]))
        sizes[k] = trace->add_symbol(fmt::format("count{}", symbols++), numbers[k]);
    }
  }
  return all;
}

Remainder remainder_of(const Trip& trip, SizeTrace* trace) {
  const Body& body = *trip.body;
  Remainder todo{.linked = body.linked, .live = body.constants, .is_body = true};
  const std::vector<Sizes> numbers = traced_numbers(trip, trace);
  const Value number = input({DType::i64, {}});
  for (std::size_t i = 0; i < body.inputs.size(); ++i) {
    const auto& [slot, path] = body.inputs[i];
    const StageInput& given = trip.inputs[i];
    Value x = todo.parameters.emplace_back(input(given.value ? given.type : Type{given.type.dtype, numbers[i]}));
    const std::string& name = body.linked->slots[slot].name;
    x.label(name, name);
    if (given.value) x = cast(reshape(integers(numbers[i]), x.shape()), x.dtype());
    if (x.size() == 0) x = full(x.dtype(), x.shape(), 0);
    if (path) {
      const Value position = path->is_backwards ? size_as(DType::i64, x.dim(path->axis) - 1) - number : number;
      x = gather(x, position, path->axis);
      x.label("", body.node->name);
    }
    todo.live.emplace_back(slot, x);
  }
  todo.parameters.push_back(number);
  if (body.node->type == "Loop") {
    todo.live.emplace_back(body.block->inputs[0], as_declared(*body.block, 0, number));
    todo.live.emplace_back(body.block->inputs[1], as_declared(*body.block, 1, scalar(DType::boolean, 1)));
  }
  for (const Body::Output& output : body.outputs)
    todo.results.emplace_back(std::to_string(todo.results.size()), output.slot);
  if (body.condition != no_slot) todo.results.emplace_back(std::to_string(todo.results.size()), body.condition);
  todo.tasks = tasks_for(todo, *body.block);
  return todo;
}

/// A host step on every trip has to be repaid, by products that the samples share or by a loop within.
bool is_worth_nesting(const Stage& stage) {
  return !stage.rest || std::ranges::any_of(topological_order(stage.graph), is_product) ||
         std::ranges::any_of(stage.rest->tasks, [](const Remainder::Task& task) { return can_nest(*task.node); });
}

}  // namespace

bool can_nest(const Node& node) {
  const auto holds_loop = [](const auto& body) { return std::ranges::any_of(body.second->nodes, can_nest); };
  if (node.bodies.empty() || node.callable) return false;
  return node.type == "Loop" || (node.type == "Scan" && node.opset >= 9) ||
         (node.type == "If" && (multiplies(node) || std::ranges::any_of(node.bodies, holds_loop)));
}

std::pair<std::string, Shape> pattern_and_counts(const Trip& trip) {
  std::string pattern = trip.body->pattern;
  Shape counts;
  for (std::size_t i = 0; i < trip.inputs.size(); ++i) {
    const StageInput& input = trip.inputs[i];
    pattern += input.value ? "=" + to_string(input.type) : fmt::format(";{}", name_of(input.type.dtype));
    for (std::size_t k = 0; const int64_t number : numbers_of(input)) {
      const bool is_free = is_count(trip, {i, k++}, number);
      pattern += is_free ? " n" : fmt::format(" {}", number);
      if (is_free) counts.push_back(number);
    }
  }
  return {std::move(pattern), std::move(counts)};
}

Stage lower(const Trip& trip, Counting counting, SizeTrace* trace) {
  Stage stage;
  try {
    stage = lower_stage(remainder_of(trip, trace), counting);
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::internal || error.kind() == ErrorKind::out_of_memory) throw;
    return {.refusal = error.message()};  // If the fault is the model's, the host will meet it too.
  }
  if (!is_worth_nesting(stage)) return {.refusal = fmt::format("node '{}' needs a value", stage.first_deferred)};
  stage.must_keep_sizes_free = true;
  stage.carried = std::ranges::count_if(stage.results,
                                        [&](const std::string& name) { return std::stoul(name) < trip.body->carried; });
  return stage;
}

std::vector<std::string> deferred_nodes(const Stage& stage) {
  std::vector<std::string> names;
  if (!stage.rest) return names;
  for (const Remainder::Task& task : stage.rest->tasks) names.push_back(task.node->name);
  return names;
}

bool leads_to_loop(const Stage& stage) {
  return stage.rest &&
         (can_nest(*stage.rest->tasks.front().node) || stage.rest->tasks.front().node->type == "SplitToSequence");
}

}  // namespace anybatch::onnx
