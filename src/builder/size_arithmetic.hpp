#pragma once

#include <optional>

#include "graph/graph.hpp"

// Exporters compute shapes with ordinary operators on small tensors. Those are folded even where the sizes are free.
namespace anybatch {

/// The elements of a small tensor of whole numbers that is constant, or is made of free sizes.
std::optional<Sizes> sizes_in(const Value& value);

/// What `value` comes to, if its operands hold free sizes and its result is whole numbers too. Null otherwise.
Value with_sizes_folded(const Value& value);

}  // namespace anybatch
