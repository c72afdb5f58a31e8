#pragma once

#include "graph/graph.hpp"

// What a stage with extents needs beyond the passes, for its selections to keep a GPU busy.
namespace anybatch::onnx {

/// Exporters write a detector's selection out for each class, which would be a thousand tiny launches. Operators that
/// are alike, on operands that are alike, become one with an axis for the classes.
Graph with_siblings_batched(const Graph& graph);

}  // namespace anybatch::onnx
