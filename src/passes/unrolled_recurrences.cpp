#include "passes/unrolled_recurrences.hpp"

#include "builder/functions.hpp"
#include "builder/recurrence.hpp"

namespace anybatch {
namespace {

/// An SM reads about this many in the time of a step's launches.
constexpr int64_t most_weights_for_one_sm = 100'000;

Value step_by_step(const op::Recurrence& op, const std::vector<Value>& operands) {
  const auto parts_along = [](const Value& x, int axis) {
    std::vector<Value> parts(int64_t{x.dim(axis)});
    for (int64_t i = 0; i < std::ssize(parts); ++i) parts[i] = pick(x, axis, i);
    return parts;
  };
  const Size hidden = operands[2].dim(3);
  const RecurrentCell cell{op, transposed(slice(operands[1], 1, 0, hidden)), pick(operands[1], 1, hidden)};
  const std::vector<Value> results =
      unrolled(cell, parts_along(operands[0], 2), parts_along(operands[2], 0), operands[3]);
  return concat({results[0], stack({results.begin() + 1, results.end()}, 0)}, 0);
}

}  // namespace

Graph with_recurrences_unrolled(const Graph& graph, const Target& target) {
  if (!target.rereads_recurrent_weights) return graph;
  return rewrite(graph, [&](const Value& old, std::vector<Value> operands) {
    const auto* layer = old.as<op::Recurrence>();
    const bool unrolls = layer != nullptr && !operands[0].dim(0).is_free() &&
                         operands[0].dim(0) <= max_unrolled_steps &&
                         operands[1].dim(1) * operands[1].dim(2) > most_weights_for_one_sm;
    return unrolls ? step_by_step(*layer, operands) : apply(old.op(), std::move(operands));
  });
}

}  // namespace anybatch
