#pragma once

#include <functional>

#include "graph/graph.hpp"

namespace anybatch {

/// Computes the feature maps that lead to a convolution with as many channels as `width_for` that convolution, so that
/// no copy has to pad them. Their other users take a slice.
Graph with_wide_channels(const Graph& graph, const std::function<int64_t(const Value& conv)>& width_for);

}  // namespace anybatch
