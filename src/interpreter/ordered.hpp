#pragma once

#include <span>

#include "graph/ops.hpp"

namespace anybatch {

/// Computes an operator that `is_ordered`.
void run_ordered(const Op& op, std::span<const Type> types, std::span<const std::byte* const> operands,
                 std::byte* result);

}  // namespace anybatch
