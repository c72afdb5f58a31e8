#include <algorithm>
#include <cctype>
#include <limits>

#include "builder/recurrence.hpp"
#include "onnx/ops/common.hpp"

// What does not depend on the state is computed for all the steps at once. The usual cells then become one
// op::Recurrence. Others are unrolled, or if they are too long for that, run in a host step.
namespace anybatch::onnx {
namespace {

/// An op::Recurrence gives a sequence to a few of a GPU's SMs. With more hidden units, products that use them all are
/// faster, where they can be had: a free length would need a plan for each value, and a long one a host step.
constexpr int64_t most_units = 256;
constexpr int64_t most_units_if_free = 512;
constexpr int64_t most_units_if_long = 4096;
/// Fewer steps are a few launches as they are.
constexpr int64_t fewest_steps = 4;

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

struct Kind {
  op::Recurrence::Cell cell;
  std::vector<std::string> activations;  ///< The usual ones.
};

bool resets_first(const NodeContext& node, const Kind& kind) {
  return kind.cell == op::Recurrence::Cell::gru && !node.flag("linear_before_reset");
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
  return !resets_first(node, kind) && !node.has("clip") && !node.flag("input_forget") &&
         (!node.has_input(7) || is_all(node.input(7), 0));
}

bool is_worth_a_kernel(Size steps, int64_t hidden) {
  if (steps.is_free() && hidden <= most_units_if_free) return true;
  return steps >= fewest_steps && hidden <= (steps > max_unrolled_steps ? most_units_if_long : most_units);
}

/// The outputs [steps, n, directions, hidden], then each last state [n, directions, hidden]. `first_states` are like
/// those, `x` is [steps, n, inputs], and `biases` [directions, 2, gates * hidden].
std::vector<Value> as_one_operator(const NodeContext& node, const op::Recurrence& op, const Value& x,
                                   const Value& biases, const std::vector<Value>& first_states) {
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
std::vector<Value> step_by_step(const NodeContext& node, const Kind& kind, bool reverses_last, const Value& x,
                                const Value& biases, const std::vector<Value>& first_states) {
  if (x.dim(0) > max_unrolled_steps) node.need_all_values();
  const int64_t directions = biases.dim(0);
  const std::vector<Activation> activations = activations_of(node, kind, directions);
  const int64_t together = steps_together(node, kind) ? directions : 1;
  std::vector<Value> results;
  for (int64_t first = 0; first < directions; first += together) {
    const auto own = [&](const Value& all) { return slice(all, 0, first, together); };
    const auto own_activations = activations.begin() + first * std::ssize(kind.activations);
    const RecurrentCell cell{.op = {kind.cell, reverses_last && first + together == directions},
                             .weights = own(node.input(2)),
                             .bias = pick(own(biases), 1, 1),
                             .activations = {own_activations, activations.end()},
                             .clip = node.has("clip") ? std::optional(node.real("clip")) : std::nullopt,
                             .resets_first = resets_first(node, kind),
                             .couples_gates = node.flag("input_forget"),
                             .peepholes = node.has_input(7) ? own(node.input_of_rank(7, 2)) : Value()};
    std::vector<Value> inputs;
    for (int64_t d = first; d < first + together; ++d)
      inputs.push_back(linear(x, pick(node.input(1), 0, d)) + pick(pick(biases, 0, d), 0, 0));
    std::vector<Value> start = first_states;
    for (Value& state : start) state = slice(state, 1, first, together);
    std::vector<Value> parts = unrolled(cell, inputs, start, node.has_input(4) ? node.input(4) : Value());
    for (std::size_t i = 0; i < results.size(); ++i) parts[i] = concat({results[i], parts[i]}, parts[i].rank() - 2);
    results = std::move(parts);
  }
  return results;
}

Operands lower_recurrent(const NodeContext& node, const Kind& kind) {
  const bool batch_first = node.flag("layout");
  const auto time_first = [&](int i) { return move_axis(node.input_of_rank(i, 3), batch_first ? 1 : 0, 0); };
  const Value x = time_first(0);
  const std::string_view direction = node.choice("direction", {"forward", "reverse", "bidirectional"});
  const int directions = direction == "bidirectional" ? 2 : 1;
  const int64_t hidden = node.count("hidden_size", node.input(2).dim(2));
  const op::Recurrence op{kind.cell, direction != "forward"};
  const int64_t width = op.gates() * hidden;
  require(node.input(1).shape() == Shape{directions, width, x.dim(2)} &&
              node.input(2).shape() == Shape{directions, width, hidden},
          "the weights do not fit the input, hidden_size and direction");
  const Value biases =
      node.has_input(3) ? reshape(node.input(3), {directions, 2, width}) : full(x.dtype(), {directions, 2, width}, 0);
  std::vector<Value> first_states;
  for (int i = 5; i < 5 + op.states(); ++i) {
    const Value given = node.has_input(i) ? move_axis(time_first(i), 0, 1) : like(x, 0);
    first_states.push_back(stretched(given, {x.dim(1), directions, hidden}));
  }

  const bool is_one_operator = x.dtype() == DType::f32 && node.input(2).is_constant() && biases.is_constant() &&
                               has_usual_cell(node, kind) && is_worth_a_kernel(x.dim(0), hidden) && x.size() > 0;
  const std::vector<Value> parts = is_one_operator
                                       ? as_one_operator(node, op, x, biases, first_states)
                                       : step_by_step(node, kind, op.reverses_last, x, biases, first_states);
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
         return lower_recurrent(n, {gru, {"Sigmoid", "Tanh"}});
       },
       "activation_alpha activation_beta activations clip direction hidden_size layout linear_before_reset",
       traits | Trait::multiplies},
      {"LSTM",
       +[](N n) {
         return lower_recurrent(n, {lstm, {"Sigmoid", "Tanh", "Tanh"}});
       },
       "activation_alpha activation_beta activations clip direction hidden_size input_forget layout",
       traits | Trait::multiplies},
      {"RNN",
       +[](N n) {
         return lower_recurrent(n, {rnn, {"Tanh"}});
       },
       "activation_alpha activation_beta activations clip direction hidden_size layout", traits | Trait::multiplies},
  };
}

}  // namespace anybatch::onnx
