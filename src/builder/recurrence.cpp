#include "builder/recurrence.hpp"

#include <algorithm>

#include "builder/functions.hpp"
#include "interpreter/evaluate.hpp"

namespace anybatch {
namespace {

using Kind = op::Recurrence::Cell;
/// The hidden state, and for an LSTM the cell state: each [n, directions, hidden].
using State = std::vector<Value>;

/// What the hidden state gives to some of the gates.
class Recall {
 public:
  /// Takes `count` columns of (weights [directions, columns, hidden], bias [directions, columns]).
  Recall(const Value& weights, const Value& bias, int64_t first, int64_t count)
      : weights_(reshape(slice(weights, 1, first, count), {bias.dim(0) * count, weights.dim(2)})),
        bias_(slice(bias, 1, first, count)) {}

  /// Each direction is a group of one convolution.
  Value operator()(const Value& h) const {
    const int64_t directions = h.dim(1);
    const Value rows = reshape(h, {1, 1, h.dim(0), directions * h.dim(2)});
    const Value sums = directions == 1
                           ? linear(rows, weights_)
                           : conv(rows, reshape(weights_, {weights_.dim(0), 1, 1, h.dim(2)}), {.groups = directions});
    return reshape(sums, joined({{h.dim(0)}, bias_.shape()})) + bias_;
  }

 private:
  Value weights_;
  Value bias_;
};

class Stepper {
 public:
  explicit Stepper(const RecurrentCell& cell)
      : cell_(cell),
        hidden_(cell.weights.dim(2)),
        recalled_(cell.weights, cell.bias, 0, (cell.resets_first ? 2 : cell.op.gates()) * hidden_) {
    if (cell.resets_first) recalled_after_reset_.emplace(cell.weights, cell.bias, 2 * hidden_, hidden_);
  }

  /// Takes a step's inputs and, if some sequences are shorter than others, which are still running. Gives its output,
  /// then the new state.
  std::vector<Value> operator()(std::span<const Value> given, const State& state) const {
    std::vector<Value> next = cell_.op.cell == Kind::lstm  ? lstm(given[0], state)
                              : cell_.op.cell == Kind::gru ? State{gru(given[0], state[0])}
                                                           : State{gate(0, recalled_(state[0]) + given[0])};
    next.insert(next.begin(), next[0]);
    if (given.size() == 1 || is_all(given[1], 1)) return next;
    for (std::size_t i = 0; i < next.size(); ++i)
      next[i] = where(given[1], next[i], i == 0 ? like(next[0], 0) : state[i - 1]);
    return next;
  }

 private:
  /// One of the gates, which lie side by side on the last axis.
  Value part(const Value& all, int64_t number) const { return slice(all, all.rank() - 1, number * hidden_, hidden_); }

  Value activated(int activation, const Value& x) const {
    if (!cell_.activations.empty()) return cell_.activations[activation](x);
    return activation == 0 && cell_.op.cell != Kind::rnn ? sigmoid(x) : tanh(x);
  }

  Value gate(int activation, const Value& x) const {
    return activated(activation, cell_.clip ? clamp(x, -*cell_.clip, *cell_.clip) : x);
  }

  Value gru(const Value& x, const Value& h) const {
    const Value all = recalled_(h);
    const Value update = gate(0, part(all, 0) + part(x, 0));
    const Value reset = gate(0, part(all, 1) + part(x, 1));
    const Value recalled = recalled_after_reset_ ? (*recalled_after_reset_)(reset * h) : reset * part(all, 2);
    return (1 - update) * gate(1, recalled + part(x, 2)) + update * h;
  }

  State lstm(const Value& x, const State& state) const {
    const Value all = recalled_(state[0]) + x;
    const auto opened = [&](int64_t i, const Value& peeped) {
      return gate(0, cell_.peepholes ? part(all, i) + part(cell_.peepholes, i) * peeped : part(all, i));
    };
    const Value input = opened(0, state[1]);
    const Value forget = cell_.couples_gates ? 1 - input : opened(2, state[1]);
    const Value c = forget * state[1] + input * gate(1, part(all, 3));
    return {opened(1, c) * activated(2, c), c};
  }

  const RecurrentCell& cell_;
  int64_t hidden_;
  Recall recalled_;
  std::optional<Recall> recalled_after_reset_;
};

// Both of these take what all the steps are given, and give their outputs and then the last state.

std::vector<Value> written_out(const Stepper& step, const std::vector<Value>& given, State state) {
  std::vector<Value> outputs(int64_t{given[0].dim(0)});
  for (int64_t i = 0; i < std::ssize(outputs); ++i) {
    std::vector<Value> rows = given;
    for (Value& row : rows) row = pick(row, 0, i);
    const std::vector<Value> next = step(rows, state);
    outputs[i] = next[0];
    state.assign(next.begin() + 1, next.end());
  }
  state.insert(state.begin(),
               outputs.empty() ? full(state[0].dtype(), joined({{0}, state[0].shape()}), 0) : stack(outputs, 0));
  return state;
}

/// For constants, where one step's graph serves all the steps.
std::vector<Value> computed(const Stepper& step, const std::vector<Value>& given, const State& state) {
  Graph graph;
  std::vector<Tensor> tensors;
  for (const Value& x : given) graph.inputs.push_back(input({x.dtype(), sizes(x, 1, x.rank())}));
  for (const Value& x : state) graph.inputs.push_back(input(x.type()));
  for (const auto* values : {&given, &state}) {
    for (const Value& x : *values) tensors.push_back(*x.constant());
  }
  graph.outputs =
      step(std::span(graph.inputs).first(given.size()), {graph.inputs.begin() + std::ssize(given), graph.inputs.end()});
  const std::span all(tensors);
  std::vector<Value> results;
  std::ranges::transform(evaluate_steps(graph, all.first(given.size()), all.last(state.size())),
                         std::back_inserter(results), constant);
  return results;
}

}  // namespace

std::vector<Value> unrolled(const RecurrentCell& cell, std::vector<Value> inputs, std::vector<Value> states,
                            const Value& lengths) {
  const int64_t steps = inputs[0].dim(0);
  const Size n = inputs[0].dim(1);
  const int64_t directions = std::ssize(inputs);
  // Joins the directions, each turned from the order of time to that of its steps, or back.
  const auto in_turns = [&](std::vector<Value> parts) {
    if (cell.op.reverses_last) parts.back() = reversed(parts.back(), 0);
    return stack(std::move(parts), 2);
  };
  std::vector<Value> given{in_turns(std::move(inputs))};
  if (lengths) {
    const Value times = along(cast(iota(steps), lengths.dtype()), 0, 3);
    const Value runs = less(in_turns(std::vector(directions, times)), reshape(lengths, {n, 1, 1}));
    if (!is_all(runs, 1)) given.push_back(runs);
  }
  const Stepper step(cell);
  std::vector<Value> results = steps > max_unrolled_steps && given[0].size() > 0
                                   ? computed(step, given, states)
                                   : written_out(step, given, std::move(states));
  std::vector<Value> outputs(directions);
  for (int64_t d = 0; d < directions; ++d) outputs[d] = pick(results[0], 2, d);
  results[0] = in_turns(std::move(outputs));
  return results;
}

}  // namespace anybatch
