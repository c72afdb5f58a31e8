#include <algorithm>
#include <cctype>
#include <limits>

#include "interpreter/evaluate.hpp"
#include "onnx/ops/common.hpp"

// What does not depend on the state is computed for all the steps at once. The usual cells then become one
// op::Recurrence. Others are unrolled, and the two directions take their steps together, which halves the launches.
namespace anybatch::onnx {
namespace {

/// A longer sequence runs in a host step, where one step's graph serves them all.
constexpr int64_t max_unrolled_steps = 512;

/// An op::Recurrence gives a sequence to a few of a GPU's SMs. With more hidden units, products that use them all are
/// faster, where they can be had: a free length would need a plan for each value, and a long one a host step.
constexpr int64_t most_units = 256;
constexpr int64_t most_units_if_free = 512;
constexpr int64_t most_units_if_long = 4096;
/// Fewer steps are a few launches as they are.
constexpr int64_t fewest_steps = 4;

using Activation = std::function<Value(const Value&)>;

/// The activations' alphas or betas. Each activation that has such a parameter consumes the next one.
class Parameters {
 public:
  explicit Parameters(std::vector<double> values) : values_(std::move(values)) {}
  double take(double fallback) { return next_ < values_.size() ? values_[next_++] : fallback; }

 private:
  std::vector<double> values_;
  std::size_t next_ = 0;
};

Activation activation_named(const std::string& given, Parameters& alphas, Parameters& betas) {
  using X = const Value&;
  std::string name = given;
  for (char& c : name) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  if (name == "sigmoid") return [](X x) { return sigmoid(x); };
  if (name == "tanh") return [](X x) { return tanh(x); };
  if (name == "relu") return [](X x) { return max(x, 0); };
  if (name == "softsign") return [](X x) { return x / (abs(x) + 1); };
  if (name == "softplus") return softplus;
  if (name == "affine") return [a = alphas.take(1), b = betas.take(0)](X x) { return x * a + b; };
  if (name == "scaledtanh") return [a = alphas.take(1), b = betas.take(1)](X x) { return tanh(x * b) * a; };
  if (name == "hardsigmoid") return [a = alphas.take(0.2), b = betas.take(0.5)](X x) { return clamp(x * a + b, 0, 1); };
  if (name == "leakyrelu") return [a = alphas.take(0.01)](X x) { return where(is_negative(x), x * a, x); };
  if (name == "thresholdedrelu") return [a = alphas.take(1)](X x) { return where(less(like(x, a), x), x, like(x, 0)); };
  if (name == "elu") return [a = alphas.take(1)](X x) { return where(is_negative(x), (exp(x) - 1) * a, x); };
  throw unsupported("the activation '{}' is not supported", given);
}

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

/// The directions of a recurrent layer that step together.
struct Cell {
  const NodeContext& node;
  int64_t hidden;
  std::vector<bool> is_backwards;  ///< For each direction.
  Recall recalled;
  std::optional<Recall> recalled_after_reset;  ///< For the last gate of a GRU that resets the state first.
  Value peepholes;                             ///< Null, or [directions, 3 * hidden].
  std::span<const Activation> activations;

  int64_t directions() const { return std::ssize(is_backwards); }
  /// From the order of time to that of direction `d`'s steps, or back.
  Value in_turn(const Value& x, int64_t d) const { return is_backwards[d] ? reversed(x, 0) : x; }
  /// Some of the gates, which lie side by side on the last axis.
  Value gates(const Value& all, int64_t first, int64_t count = 1) const {
    return slice(all, all.rank() - 1, first * hidden, count * hidden);
  }
  Value gate(int activation, const Value& x) const {
    return activations[activation](node.has("clip") ? clamp(x, -node.real("clip"), node.real("clip")) : x);
  }
};

/// The hidden state, and for an LSTM the cell state: each [batch, directions, hidden].
using State = std::vector<Value>;
/// `x` is the step's input times its weights, with their bias.
using Step = State (*)(const Cell& cell, const Value& x, const State& state);

State rnn_step(const Cell& cell, const Value& x, const State& state) {
  return {cell.gate(0, cell.recalled(state[0]) + x)};
}

State gru_step(const Cell& cell, const Value& x, const State& state) {
  const Value& h = state[0];
  const Value all = cell.recalled(h);
  const Value update = cell.gate(0, cell.gates(all, 0) + cell.gates(x, 0));
  const Value reset = cell.gate(0, cell.gates(all, 1) + cell.gates(x, 1));
  const Value recalled =
      cell.recalled_after_reset ? (*cell.recalled_after_reset)(reset * h) : reset * cell.gates(all, 2);
  return {(1 - update) * cell.gate(1, recalled + cell.gates(x, 2)) + update * h};
}

State lstm_step(const Cell& cell, const Value& x, const State& state) {
  const Value all = cell.recalled(state[0]) + x;
  const auto gate = [&](int64_t i, const Value& peeped) {
    const Value sum = cell.gates(all, i);
    return cell.gate(0, cell.peepholes ? sum + cell.gates(cell.peepholes, i) * peeped : sum);
  };
  const Value input = gate(0, state[1]);
  const Value forget = cell.node.flag("input_forget") ? 1 - input : gate(2, state[1]);
  const Value c = forget * state[1] + input * cell.gate(1, cell.gates(all, 3));
  return {gate(1, c) * cell.activations[2](c), c};
}

struct Kind {
  op::Recurrence::Cell cell;
  Step step;
  int64_t gates;
  int states;
  std::vector<std::string> activations;
};

/// Takes what a step is given: its inputs and, if some sequences are shorter than others, which are still running.
/// Gives its output, then the new state.
std::vector<Value> advance(const Kind& kind, const Cell& cell, std::span<const Value> given, const State& state) {
  std::vector<Value> next = kind.step(cell, given[0], state);
  next.insert(next.begin(), next[0]);
  for (std::size_t i = 0; given.size() > 1 && i < next.size(); ++i)
    next[i] = where(given[1], next[i], i == 0 ? like(next[0], 0) : state[i - 1]);
  return next;
}

std::vector<Value> computed_on_host(const Kind& kind, const Cell& cell, const std::vector<Value>& given,
                                    const State& state) {
  Graph step;
  std::vector<Tensor> tensors;
  for (const Value& x : given) step.inputs.push_back(input({x.dtype(), sizes(x, 1, x.rank())}));
  for (const Value& x : state) step.inputs.push_back(input(x.type()));
  for (const auto* values : {&given, &state}) std::ranges::transform(*values, std::back_inserter(tensors), known);
  step.outputs = advance(kind, cell, std::span(step.inputs).first(given.size()),
                         {step.inputs.end() - kind.states, step.inputs.end()});
  const std::span all(tensors);
  std::vector<Value> results;
  std::ranges::transform(evaluate_steps(step, all.first(given.size()), all.last(state.size())),
                         std::back_inserter(results), constant);
  return results;
}

/// Gives the outputs [steps, batch, directions, hidden], then the final states. `inputs` has gates * hidden in the last
/// place.
std::vector<Value> all_steps(const Kind& kind, const Cell& cell, const Value& inputs, State state) {
  const int64_t steps = inputs.dim(0);
  std::vector<Value> given{inputs};
  const Value lengths = cell.node.has_input(4) ? reshape(cell.node.input(4), {inputs.dim(1), 1, 1}) : Value();
  if (lengths && !is_all(lengths, static_cast<double>(steps))) {
    std::vector<Value> times(cell.directions());
    for (int64_t d = 0; d < cell.directions(); ++d) times[d] = cell.in_turn(cast(iota(steps), lengths.dtype()), d);
    given.push_back(less(reshape(stack(times, 1), {steps, 1, cell.directions(), 1}), lengths));
  }
  if (steps > max_unrolled_steps && inputs.size() > 0) return computed_on_host(kind, cell, given, state);

  std::vector<Value> outputs(steps);
  for (int64_t i = 0; i < steps; ++i) {
    std::vector<Value> rows = given;
    for (Value& row : rows) row = pick(row, 0, i);
    const std::vector<Value> next = advance(kind, cell, rows, state);
    outputs[i] = next[0];
    state.assign(next.begin() + 1, next.end());
  }
  state.insert(state.begin(), steps > 0 ? stack(outputs, 0) : full(inputs.dtype(), joined({{0}, state[0].shape()}), 0));
  return state;
}

/// Whether one cell serves both directions, as it does with the usual activations.
bool steps_together(const NodeContext& node, const Kind& kind) {
  const std::vector<std::string> names = node.texts("activations");
  const std::size_t count = kind.activations.size();
  const bool are_alike =
      names.size() < 2 * count ? names.size() <= count : std::equal(&names[0], &names[count], &names[count]);
  return are_alike && !node.has("activation_alpha") && !node.has("activation_beta") && node.input(2).is_constant() &&
         node.input(0).size() > 0;
}

std::vector<Activation> activations_of(const NodeContext& node, const Kind& kind, int64_t directions) {
  const std::vector<std::string> names = node.has("activations") ? node.texts("activations") : kind.activations;
  require(names.size() >= kind.activations.size(), "there are too few activations");
  Parameters alphas(node.reals("activation_alpha"));
  Parameters betas(node.reals("activation_beta"));
  std::vector<Activation> activations;
  activations.reserve(directions * kind.activations.size());
  for (std::size_t i = 0; i < directions * kind.activations.size(); ++i) {
    activations.push_back(activation_named(names[i % names.size()], alphas, betas));
  }
  return activations;
}

bool has_usual_cell(const NodeContext& node, const Kind& kind) {
  const std::vector<std::string> names = node.texts("activations");
  for (std::size_t i = 0; i < names.size(); ++i) {
    if (names[i] != kind.activations[i % kind.activations.size()]) return false;
  }
  return (kind.step != gru_step || node.flag("linear_before_reset")) && !node.has("clip") &&
         !node.flag("input_forget") && (!node.has_input(7) || is_all(node.input(7), 0));
}

bool is_worth_a_kernel(Size steps, int64_t hidden) {
  if (steps.is_free() && hidden <= most_units_if_free) return true;
  return steps >= fewest_steps && hidden <= (steps > max_unrolled_steps ? most_units_if_long : most_units);
}

/// The outputs [steps, n, directions, hidden], then each last state [n, directions, hidden]. `first_states` are like
/// those, `x` is [steps, n, inputs], and `biases` [directions, 2, gates * hidden].
std::vector<Value> as_one_operator(const NodeContext& node, const op::Recurrence& op, const Value& x,
                                   const Value& biases, const State& first_states) {
  const Value& recalled = node.input(2);
  const Size steps = x.dim(0);
  const Sizes gates{recalled.dim(0), recalled.dim(1)};
  const Value all = linear(x, reshape(node.input(1), {element_count(gates), x.dim(2)})) +
                    reshape(pick(biases, 1, 0), {element_count(gates)});
  const Value lengths = node.has_input(4) ? cast(reshape(node.input(4), {x.dim(1)}), DType::i32)
                                          : full(DType::i32, {x.dim(1)}, std::numeric_limits<std::int32_t>::max());
  const Value results =
      apply(op, {reshape(all, joined({sizes(x, 0, 2), gates})),
                 concat({transposed(recalled), slice(biases, 1, 1, 1)}, 1), stack(first_states, 0), lengths});
  std::vector<Value> parts{slice(results, 0, 0, steps)};
  for (int64_t state = 0; state < op.states(); ++state) parts.push_back(pick(results, 0, steps + state));
  return parts;
}

/// As `as_one_operator`.
std::vector<Value> unrolled(const NodeContext& node, const Kind& kind, bool reverses_last, const Value& x,
                            const Value& biases, const State& first_states) {
  if (x.dim(0) > max_unrolled_steps) node.need_all_values();
  const int64_t directions = biases.dim(0);
  const int64_t width = biases.dim(2);
  const int64_t hidden = width / kind.gates;
  const std::vector<Activation> activations = activations_of(node, kind, directions);
  const int64_t together = steps_together(node, kind) ? directions : 1;
  std::vector<Value> sequences;
  std::vector<std::vector<Value>> last_states(kind.states);
  for (int64_t first = 0; first < directions; first += together) {
    const auto own = [&](const Value& all) { return slice(all, 0, first, together); };
    const Value weights = own(node.input(2));
    const Value bias = pick(own(biases), 1, 1);
    const int64_t late = kind.step == gru_step && !node.flag("linear_before_reset") ? hidden : 0;
    Cell cell{
        .node = node,
        .hidden = hidden,
        .recalled = {weights, bias, 0, width - late},
        .recalled_after_reset = late > 0 ? std::optional(Recall(weights, bias, width - late, late)) : std::nullopt,
        .peepholes = node.has_input(7) ? own(node.input_of_rank(7, 2)) : Value(),
        .activations = std::span(activations).subspan(first * kind.activations.size())};
    std::vector<Value> inputs;
    for (int64_t d = first; d < first + together; ++d) {
      cell.is_backwards.push_back(reverses_last && d == directions - 1);
      inputs.push_back(cell.in_turn(linear(x, pick(node.input(1), 0, d)) + pick(pick(biases, 0, d), 0, 0), d - first));
    }
    State start;
    for (const Value& state : first_states) start.push_back(slice(state, 1, first, together));
    const std::vector<Value> outputs = all_steps(kind, cell, stack(inputs, 2), start);
    for (int d = 0; d < together; ++d) sequences.push_back(cell.in_turn(pick(outputs[0], 2, d), d));
    for (int s = 0; s < kind.states; ++s) last_states[s].push_back(outputs[1 + s]);
  }
  std::vector<Value> results{stack(sequences, 2)};
  for (const std::vector<Value>& parts : last_states) results.push_back(concat(parts, 1));
  return results;
}

Operands lower_recurrent(const NodeContext& node, const Kind& kind) {
  const bool batch_first = node.flag("layout");
  const auto time_first = [&](int i) { return move_axis(node.input_of_rank(i, 3), batch_first ? 1 : 0, 0); };
  const Value x = time_first(0);
  const std::string_view direction = node.choice("direction", {"forward", "reverse", "bidirectional"});
  const int directions = direction == "bidirectional" ? 2 : 1;
  const int64_t hidden = node.count("hidden_size", node.input(2).dim(2));
  const int64_t width = kind.gates * hidden;
  require(node.input(1).shape() == Shape{directions, width, x.dim(2)} &&
              node.input(2).shape() == Shape{directions, width, hidden},
          "the weights do not fit the input, hidden_size and direction");
  const Value biases =
      node.has_input(3) ? reshape(node.input(3), {directions, 2, width}) : full(x.dtype(), {directions, 2, width}, 0);
  State first_states;
  for (int i = 5; i < 5 + kind.states; ++i) {
    const Value given = node.has_input(i) ? move_axis(time_first(i), 0, 1) : like(x, 0);
    first_states.push_back(stretched(given, {x.dim(1), directions, hidden}));
  }

  const op::Recurrence op{kind.cell, direction != "forward"};
  const bool is_one_operator = x.dtype() == DType::f32 && node.input(2).is_constant() && biases.is_constant() &&
                               has_usual_cell(node, kind) && is_worth_a_kernel(x.dim(0), hidden) && x.size() > 0;
  const std::vector<Value> parts = is_one_operator ? as_one_operator(node, op, x, biases, first_states)
                                                   : unrolled(node, kind, op.reverses_last, x, biases, first_states);
  Operands results{move_axis(parts[0], 1, batch_first ? 0 : 2)};
  for (const Value& state : std::span(parts).subspan(1)) results.emplace_back(move_axis(state, 0, batch_first ? 0 : 1));
  return results;
}

}  // namespace

Operators recurrent_operators() {
  using N = const NodeContext&;
  using enum op::Recurrence::Cell;
  constexpr Trait traits = Trait::in_f32;
  return {
      {"GRU",
       +[](N n) {
         return lower_recurrent(n, {gru, gru_step, 3, 1, {"Sigmoid", "Tanh"}});
       },
       "activation_alpha activation_beta activations clip direction hidden_size layout linear_before_reset",
       traits | Trait::multiplies},
      {"LSTM",
       +[](N n) {
         return lower_recurrent(n, {lstm, lstm_step, 4, 2, {"Sigmoid", "Tanh", "Tanh"}});
       },
       "activation_alpha activation_beta activations clip direction hidden_size input_forget layout",
       traits | Trait::multiplies},
      {"RNN",
       +[](N n) {
         return lower_recurrent(n, {rnn, rnn_step, 1, 1, {"Tanh"}});
       },
       "activation_alpha activation_beta activations clip direction hidden_size layout", traits | Trait::multiplies},
  };
}

}  // namespace anybatch::onnx
