#pragma once

#include "cuda/generate/candidates.hpp"

namespace anybatch::cuda {

/// The one kernel that joins rows of any type and size.
const Variant& gathering_kernel();

/// The launches that copy `rows` to consecutive places at `to`.
std::vector<Launch> gather_rows(std::span<const Address> rows, int64_t row_bytes, Address to);

/// The most axes of an array that `compact_array` takes.
constexpr std::size_t most_strided_axes = 64;

const Variant& compacting_kernel();
/// Copies a strided array, which must not be empty, to dense memory at `to`. Strides count elements.
Launch compact_array(DType dtype, const Shape& shape, const Strides& strides, Address from, Address to);

}  // namespace anybatch::cuda
