#pragma once

#include "cuda/generate/recipe.hpp"

namespace anybatch::cuda {

/// The one kernel that joins rows of any type and size.
const Variant& gathering_kernel();

/// Its launches that copy `rows` to `to`, one after another.
std::vector<Launch> gather_rows(std::span<const Address> rows, int64_t row_bytes, Address to);

}  // namespace anybatch::cuda
