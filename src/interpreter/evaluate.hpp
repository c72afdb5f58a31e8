#pragma once

#include <span>

#include "graph/graph.hpp"

namespace anybatch {

/// Computes one operator eagerly on the host, for constant folding and for the host steps of a run.
Tensor evaluate(const Op& op, std::span<const Tensor> operands);

/// Computes a graph for one sample, an operator at a time. The reference that the passes are tested against.
std::vector<Tensor> evaluate(const Graph& graph, std::span<const Tensor> inputs);

/// Computes a recurrence. `step` takes a row of each of `sequences` and then the states, and gives a row of results and
/// then the new states, none of which is one of its inputs. Gives all the results, and then the last states.
std::vector<Tensor> evaluate_steps(const Graph& step, std::span<const Tensor> sequences,
                                   std::span<const Tensor> states);

}  // namespace anybatch
