#pragma once

#include "cuda/generate/printer.hpp"

// What the generators of GEMMs share. Here and in the kernels, `rows` is M, `columns` is N, `depth` is K, and `sums`
// are the accumulators. A convolution is an implicit GEMM. No variant splits K, which would change the order of sums.
namespace anybatch::cuda {

/// The type in which operands are multiplied.
DType element_type(Arithmetic arithmetic);
DType element_type(const kernel::Conv& conv, const Plan& plan);

/// Whether both operands are E4M3 codes, which are held as u8 and summed in f32.
inline bool is_fp8(const kernel::Conv& conv) { return conv.weights.dtype() == DType::u8; }

/// [k, r, s, c / groups]. Lazy weights are made, and not kept.
Tensor weights_of(const kernel::Conv& conv);
/// The GEMM's K.
int64_t depth_of(const kernel::Conv& conv);

/// Packs weights as a `dtype` matrix. Element (r, c) is weight source[c] of filter filters[r], or 0 if either is -1.
Tensor pack_weights(const Tensor& weights, DType dtype, const std::vector<int64_t>& filters,
                    const std::vector<int64_t>& source);
/// 0, 1, ..., count - 1, then -1 up to a multiple of `multiple`.
std::vector<int64_t> padded_sequence(int64_t count, int64_t multiple = 1);

/// The largest power of two, up to `most`, that is sure to divide all the numbers.
int64_t common_alignment(std::initializer_list<Size> numbers, int64_t most);
/// The widest vector access, up to 16 columns, that is sure to be contiguous and aligned.
int64_t column_alignment(const Printer& out, const Access& access, Size columns);

bool is_padded(const op::Conv& geometry);
/// Whether the image is already the GEMM's A matrix, with no im2col.
bool is_pointwise(const kernel::Conv& conv);

/// Prints the filter's constants, each after `prefix`.
void print_filter(Printer& out, const kernel::Conv& conv, std::string_view prefix = "");
/// Prints `Extent extent_of(f)`. With `as_rows`, which a pointwise convolution allows, each pixel counts as an image.
void print_extent(Printer& out, const kernel::Conv& conv, bool as_rows);

/// How a GEMM's matrix, row and column map to the loops of its epilogue.
struct EpilogueLayout {
  std::string preamble;  ///< Statements that the counters need.
  Counters counters;
  Size columns = 0;  ///< Of one matrix.
};
/// M runs over the output pixels of the whole batch, and each group of `columns` filters is a matrix.
EpilogueLayout conv_layout(Printer& out, const kernel::Conv& conv, int64_t columns);

/// Each sample has a matrix for each index of the leading loops.
EpilogueLayout matmul_layout(Printer& out, const Sizes& loops);

/// The steps of an epilogue that read the accumulator.
KnownSteps sums_in(const LoopNest& epilogue);

/// Prints the types Sum and Stored, results.cuh with what it declares, and `epilogue<n>(f, sums, matrix, row, column,
/// end)`. That turns n accumulators into results, from a column that is a multiple of n; columns from `end` on repeat
/// the last valid one. `more_parameters` extend its signature for the expressions in `known`, which refer to
/// accumulator `i`.
void print_epilogue(Printer& out, const LoopNest& epilogue, const EpilogueLayout& layout, DType element,
                    std::string_view more_parameters = "", KnownSteps known = {});

}  // namespace anybatch::cuda
