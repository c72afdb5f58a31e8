#pragma once

#include "cuda/generate/recipe.hpp"

namespace anybatch::cuda {

/// The one kernel that joins rows of any type and size.
const Variant& gathering_kernel();

/// Its launches that copy `rows` to `to`, one after another.
std::vector<Launch> gather_rows(std::span<const Address> rows, int64_t row_bytes, Address to);

/// The most axes of an array that `compact_array` takes.
constexpr std::size_t most_strided_axes = 64;

const Variant& compacting_kernel();
/// Copies the array whose element i lies i . strides elements from `from`, which is not empty, densely to `to`.
Launch compact_array(DType dtype, const Shape& shape, const Strides& strides, Address from, Address to);

}  // namespace anybatch::cuda
