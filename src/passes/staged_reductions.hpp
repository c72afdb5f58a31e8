#pragma once

#include "graph/graph.hpp"
#include "plan/target.hpp"

namespace anybatch {

/// x with `axis` as two, [chunks, chunk], and `fill` past its end.
Value in_chunks(const Value& x, int axis, int64_t chunk, const Literal& fill);
/// The longest chunk that divides `length`, in steps of `multiple` down to `shortest`. If none does, `longest`.
int64_t chunk_for(Size length, int64_t shortest, int64_t longest, int64_t multiple = 1);

/// The expansion of a long norm that finds both its moments in one pass over `x`. Null for other norms, for a length
/// that is free or has no suitable factor, and on a CPU, whose passes are not bound by memory.
Value standardized_in_stages(const op::Normalize& op, const Value& x, const Target& target);

}  // namespace anybatch
