#pragma once

#include <span>

#include "graph/ops.hpp"

namespace anybatch {

/// Computes a Scatter, Scan or TopK: the operators in which an element depends on those before it.
void run_ordered(const Op& op, std::span<const Type> types, std::span<const std::byte* const> operands,
                 std::byte* result);

}  // namespace anybatch
