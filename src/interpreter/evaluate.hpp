#pragma once

#include <span>

#include "graph/graph.hpp"

namespace anybatch {

/// Computes one operator eagerly on the host, for constant folding and for the host steps of a run.
Tensor evaluate(const Op& op, std::span<const Tensor> operands);

/// Computes a graph for one sample, an operator at a time. The reference that the passes are tested against.
std::vector<Tensor> evaluate(const Graph& graph, std::span<const Tensor> inputs);

}  // namespace anybatch
