#include "passes/unrolled_recurrences.hpp"

#include "builder/functions.hpp"

namespace anybatch {
namespace {

constexpr int64_t most_steps = 512;
/// An SM reads about this many in the time of a step's launches.
constexpr int64_t most_weights_for_one_sm = 100'000;

using Cell = op::Recurrence::Cell;

/// The states after a step. `recalled` and `given` have the gates side by side on their last axis.
std::vector<Value> advanced(Cell cell, const Value& recalled, const Value& given, const std::vector<Value>& states) {
  const Size hidden = states[0].dim(2);
  const auto part = [&](const Value& all, int64_t gate) { return slice(all, 2, hidden * gate, hidden); };
  if (cell == Cell::gru) {
    const auto open = [&](int64_t gate) { return sigmoid(part(recalled, gate) + part(given, gate)); };
    const Value update = open(0);
    return {(1 - update) * tanh(open(1) * part(recalled, 2) + part(given, 2)) + update * states[0]};
  }
  const Value all = recalled + given;
  if (cell == Cell::rnn) return {tanh(all)};
  const Value memory = sigmoid(part(all, 2)) * states[1] + sigmoid(part(all, 0)) * tanh(part(all, 3));
  return {sigmoid(part(all, 1)) * tanh(memory), memory};
}

/// Each direction is a group of one convolution.
Value unrolled(const op::Recurrence& op, const std::vector<Value>& operands) {
  const int64_t steps = operands[0].dim(0);
  const Size n = operands[0].dim(1);
  const int64_t directions = operands[0].dim(2);
  const Size width = operands[0].dim(3);
  const Size hidden = operands[2].dim(3);
  const auto in_turns = [&](const Value& x) {  // From the order of time to that of the steps, or back.
    const Value last = slice(x, 2, directions - 1, 1);
    return op.reverses_last ? concat({slice(x, 2, 0, directions - 1), reversed(last, 0)}, 2) : x;
  };
  const Value weights = reshape(transposed(slice(operands[1], 1, 0, hidden)), {width * directions, 1, 1, hidden});
  const Value bias = pick(operands[1], 1, hidden);
  const Value inputs = in_turns(operands[0]);
  const Value times = broadcast_to(along(cast(iota(steps), DType::i32), 0, 4), {steps, 1, directions, 1});
  const Value runs = less(in_turns(times), along(operands[3], 1, 4));

  std::vector<Value> states(op.states());
  for (int64_t i = 0; i < op.states(); ++i) states[i] = pick(operands[2], 0, i);
  std::vector<Value> outputs;
  for (int64_t step = 0; step < steps; ++step) {
    const Value sums = conv(reshape(states[0], {1, 1, n, hidden * directions}), weights, {.groups = directions});
    std::vector<Value> next =
        advanced(op.cell, reshape(sums, {n, directions, width}) + bias, pick(inputs, 0, step), states);
    outputs.push_back(next[0]);
    if (const Value is_running = pick(runs, 0, step); !is_all(is_running, 1)) {
      outputs.back() = where(is_running, next[0], like(next[0], 0));
      for (std::size_t i = 0; i < next.size(); ++i) next[i] = where(is_running, next[i], states[i]);
    }
    states = std::move(next);
  }
  return concat({in_turns(stack(outputs, 0)), stack(states, 0)}, 0);
}

}  // namespace

Graph with_recurrences_unrolled(const Graph& graph, const Target& target) {
  if (!target.rereads_recurrent_weights) return graph;
  return rewrite(graph, [&](const Value& old, std::vector<Value> operands) {
    const auto* layer = old.as<op::Recurrence>();
    const bool unrolls = layer != nullptr && !operands[0].dim(0).is_free() && operands[0].dim(0) <= most_steps &&
                         operands[1].dim(1) * operands[1].dim(2) > most_weights_for_one_sm;
    return unrolls ? unrolled(*layer, operands) : apply(old.op(), std::move(operands));
  });
}

}  // namespace anybatch
