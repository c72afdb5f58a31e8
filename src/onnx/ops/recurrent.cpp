#include <algorithm>
#include <cctype>

#include "onnx/ops/common.hpp"

// Recurrences are unrolled. What does not depend on the state is computed for all the steps at once.
namespace anybatch::onnx {
namespace {

/// A longer sequence runs in a host step, where it needs no graph.
constexpr int64_t max_unrolled_steps = 512;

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

/// One direction of a recurrent layer.
struct Cell {
  const NodeContext& node;
  int64_t direction;
  int64_t hidden;
  Value recurrence;       ///< [gates * hidden, hidden]
  Value recurrence_bias;  ///< [gates * hidden]
  std::span<const Activation> activations;

  /// Some of the gates, which lie side by side on the last axis.
  Value gates(const Value& all, int64_t first, int64_t count = 1) const {
    return slice(all, all.rank() - 1, first * hidden, count * hidden);
  }
  Value gate(int activation, const Value& x) const {
    return activations[activation](node.has("clip") ? clamp(x, -node.real("clip"), node.real("clip")) : x);
  }
};

/// The hidden state, and for an LSTM the cell state: each [batch, hidden].
using State = std::vector<Value>;
/// `x` is the step's input times its weights, with their bias.
using Step = State (*)(const Cell& cell, const Value& x, const State& state);

State rnn_step(const Cell& cell, const Value& x, const State& state) {
  return {cell.gate(0, linear(state[0], cell.recurrence) + cell.recurrence_bias + x)};
}

State gru_step(const Cell& cell, const Value& x, const State& state) {
  const Value& h = state[0];
  const Value all = linear(h, cell.recurrence) + cell.recurrence_bias;
  const Value update = cell.gate(0, cell.gates(all, 0) + cell.gates(x, 0));
  const Value reset = cell.gate(0, cell.gates(all, 1) + cell.gates(x, 1));
  const Value recalled = cell.node.flag("linear_before_reset")
                             ? reset * cell.gates(all, 2)
                             : cell.gates(linear(reset * h, cell.recurrence) + cell.recurrence_bias, 2);
  return {(1 - update) * cell.gate(1, recalled + cell.gates(x, 2)) + update * h};
}

State lstm_step(const Cell& cell, const Value& x, const State& state) {
  const Value all = linear(state[0], cell.recurrence) + cell.recurrence_bias + x;
  const auto gate = [&](int64_t i, const Value& peeped) {
    if (!cell.node.has_input(7)) return cell.gate(0, cell.gates(all, i));
    return cell.gate(0, cell.gates(all, i) + cell.gates(pick(cell.node.input(7), 0, cell.direction), i) * peeped);
  };
  const Value input = gate(0, state[1]);
  const Value forget = cell.node.flag("input_forget") ? 1 - input : gate(2, state[1]);
  const Value c = forget * state[1] + input * cell.gate(1, cell.gates(all, 3));
  return {gate(1, c) * cell.activations[2](c), c};
}

struct Kind {
  Step step;
  int64_t gates;
  int states;
  std::vector<std::string> activations;
};

/// Gives the outputs [time, batch, hidden], then the final states. `inputs` is [time, batch, gates * hidden].
std::vector<Value> unroll(const Kind& kind, const Cell& cell, const Value& inputs, State state, bool backwards) {
  const int64_t steps = inputs.dim(0);
  const Value lengths = cell.node.has_input(4) ? reshape(cell.node.input(4), {inputs.dim(1), 1}) : Value();
  const bool ragged = lengths && !is_all(lengths, static_cast<double>(steps));
  std::vector<Value> outputs(steps);
  for (int64_t i = 0; i < steps; ++i) {
    const int64_t t = backwards ? steps - 1 - i : i;
    State next = kind.step(cell, pick(inputs, 0, t), state);
    outputs[t] = next[0];
    if (ragged) {
      const Value running = less(like(lengths, static_cast<double>(t)), lengths);
      outputs[t] = where(running, next[0], like(inputs, 0));
      for (int s = 0; s < kind.states; ++s) next[s] = where(running, next[s], state[s]);
    }
    state = std::move(next);
  }
  state.insert(state.begin(), steps > 0 ? stack(outputs, 0) : full(inputs.dtype(), {0, inputs.dim(1), cell.hidden}, 0));
  return state;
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
  if (x.dim(0) > max_unrolled_steps) node.need_all_values();
  const std::vector<Activation> activations = activations_of(node, kind, directions);
  const Value biases =
      node.has_input(3) ? reshape(node.input(3), {directions, 2, width}) : full(x.dtype(), {directions, 2, width}, 0);

  std::vector<std::vector<Value>> by_output(1 + kind.states);
  for (int d = 0; d < directions; ++d) {
    const auto weights = [&](int i) { return pick(node.input(i), 0, d); };
    const Value bias = pick(biases, 0, d);
    const auto own_activations = std::span(activations).subspan(d * kind.activations.size());
    const Cell cell{node, d, hidden, weights(2), pick(bias, 0, 1), own_activations};
    State start;
    for (int i = 5; i < 5 + kind.states; ++i) {
      start.push_back(stretched(node.has_input(i) ? pick(time_first(i), 0, d) : like(x, 0), {x.dim(1), hidden}));
    }
    const Value inputs = linear(x, weights(1)) + pick(bias, 0, 0);
    const std::vector<Value> outputs = unroll(kind, cell, inputs, start, d == 1 || direction == "reverse");
    for (std::size_t i = 0; i < outputs.size(); ++i) by_output[i].push_back(outputs[i]);
  }
  Operands results{move_axis(stack(by_output[0], 1), 2, batch_first ? 0 : 2)};
  for (int s = 1; s <= kind.states; ++s) results.emplace_back(stack(by_output[s], batch_first ? 1 : 0));
  return results;
}

}  // namespace

Operators recurrent_operators() {
  using N = const NodeContext&;
  constexpr Trait traits = Trait::in_f32;
  return {
      {"GRU",
       +[](N n) {
         return lower_recurrent(n, {gru_step, 3, 1, {"Sigmoid", "Tanh"}});
       },
       "activation_alpha activation_beta activations clip direction hidden_size layout linear_before_reset",
       traits | Trait::multiplies},
      {"LSTM",
       +[](N n) {
         return lower_recurrent(n, {lstm_step, 4, 2, {"Sigmoid", "Tanh", "Tanh"}});
       },
       "activation_alpha activation_beta activations clip direction hidden_size input_forget layout",
       traits | Trait::multiplies},
      {"RNN",
       +[](N n) {
         return lower_recurrent(n, {rnn_step, 1, 1, {"Tanh"}});
       },
       "activation_alpha activation_beta activations clip direction hidden_size layout", traits | Trait::multiplies},
  };
}

}  // namespace anybatch::onnx
