#pragma once

#include "graph/graph.hpp"
#include "plan/target.hpp"

namespace anybatch {

/// Writes out the steps of each short, wide op::Recurrence for a GPU that has no clusters. One SM would read all its
/// weights in each step, which takes longer than the launches of a product that uses them all.
Graph with_recurrences_unrolled(const Graph& graph, const Target& target);

}  // namespace anybatch
