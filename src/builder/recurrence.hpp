#pragma once

#include <functional>

#include "builder/build.hpp"

// Recurrent layers written out step by step. Gates are in ONNX's order.
namespace anybatch {

/// More steps than this would make too large a graph.
constexpr int64_t max_unrolled_steps = 512;

using Activation = std::function<Value(const Value&)>;

/// The directions of a layer that take their steps together, which halves the launches.
struct RecurrentCell {
  op::Recurrence op;
  Value weights;  ///< [directions, gates * hidden, hidden]
  Value bias;     ///< [directions, gates * hidden]

  // How it differs from the cell of an op::Recurrence, if at all.
  std::vector<Activation> activations;  ///< As ONNX lists them for one direction.
  std::optional<double> clip;           ///< Of what each gate's activation takes.
  bool resets_first = false;            ///< A GRU's reset gate comes before the product.
  bool couples_gates = false;           ///< An LSTM's forget gate is 1 less its input gate.
  Value peepholes;                      ///< An LSTM's, [directions, 3 * hidden].
};

/// Gives the outputs [steps, n, directions, hidden], then each last state [n, directions, hidden].
/// `inputs` has what each direction's input gives to its gates, [steps, n, gates * hidden]. `lengths` is [n], or null.
/// Past `max_unrolled_steps`, all must be constant.
std::vector<Value> unrolled(const RecurrentCell& cell, std::vector<Value> inputs, std::vector<Value> states,
                            const Value& lengths);

}  // namespace anybatch
