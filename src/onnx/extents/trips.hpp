#pragma once

#include <vector>

#include "graph/graph.hpp"

namespace anybatch::onnx {

/// Does for all the trips of a loop at once what `values` do for one. `trip` is the scalar that they know theirs by,
/// and `numbers` has one for each. Each result has a new first axis. Throws NeedsValue if that takes too much memory or
/// work.
std::vector<Value> for_all_trips(const std::vector<Value>& values, const Value& trip, const Value& numbers);

/// The operator of `old` for all trips. Those of its `operands` that differ between trips have a new first axis.
Value for_all_trips(const Value& old, std::vector<Value> operands, Size trips);

/// The multiply-adds for each element of a product, and 0 for any other value.
Size depth_of(const Value& value);

/// Whether any of `value` is computed from `trip`.
bool depends_on(const Value& value, const Value& trip);

}  // namespace anybatch::onnx
