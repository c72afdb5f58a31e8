#pragma once

#include "graph/graph.hpp"
#include "plan/target.hpp"

namespace anybatch {

/// The expansion of a long norm that finds both its moments in one pass over `x`. Null for other norms, for a length
/// that is free or has no suitable factor, and on a CPU, whose passes are not bound by memory.
Value standardized_in_stages(const op::Normalize& op, const Value& x, const Target& target);

}  // namespace anybatch
