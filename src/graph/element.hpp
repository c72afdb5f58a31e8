#pragma once

#include <span>

#include "graph/loop_nest.hpp"

namespace anybatch {

/// The nests that together compute a Map, View, Pad, Concat, Gather or Reduce whose result is not empty.
/// Operand i is read from buffer i, and the result is stored in the buffer after the last operand's.
std::vector<LoopNest> nests_of(const Op& op, std::span<const Type> operands);

}  // namespace anybatch
