#pragma once

#include "cuda/generate/printer.hpp"

// What the generators of products share.
namespace anybatch::cuda {

/// The type in which a convolution's operands are multiplied.
DType element_type(const kernel::Conv& conv, const Plan& plan);

/// Weights as `dtype`: element i is weight number source[i % row] of filter filters[i / row], and 0 where either is -1.
Tensor pack_weights(const Tensor& weights, DType dtype, const std::vector<int64_t>& filters,
                    const std::vector<int64_t>& source);
/// 0, 1, ..., count - 1, then -1 up to a multiple of `multiple`.
std::vector<int64_t> padded_sequence(int64_t count, int64_t multiple = 1);

/// The largest power of two, up to `most`, that divides all the numbers.
int64_t common_alignment(std::initializer_list<int64_t> numbers, int64_t most);

/// Prints the filter's constants, each after `prefix`.
void print_filter(Printer& out, const kernel::Conv& conv, std::string_view prefix = "");
/// Prints `Extent extent_of(f)`.
void print_extent(Printer& out, const kernel::Conv& conv);

/// How a product's matrix, row and column stand for the loops of its epilogue.
struct EpilogueLayout {
  std::string preamble;  ///< Statements that the counters need.
  Counters counters;
  int64_t columns = 0;  ///< Of one matrix.
};
/// Rows are the pixels of the whole batch, and each group of `columns` filters is a matrix.
EpilogueLayout conv_layout(Printer& out, const kernel::Conv& conv, int64_t columns);

/// The matrices are those of the leading loops, in each sample.
EpilogueLayout matmul_layout(Printer& out, const Shape& loops);

/// The steps of an epilogue that are the product's sum.
KnownSteps sums_in(const LoopNest& epilogue);

/// Prints the types Sum and Stored, results.cuh with what it declares, and `epilogue<n>(f, sums, matrix, row, column,
/// end)`, which finishes n sums from a multiple of n on, repeating the last column before `end` for those past it.
/// `more_parameters` are added to the epilogue's, for the expressions in `known`, which are those of sum number `i`.
void print_epilogue(Printer& out, const LoopNest& epilogue, const EpilogueLayout& layout, DType element,
                    std::string_view more_parameters = "", KnownSteps known = {});

}  // namespace anybatch::cuda
