#pragma once

#include "cuda/generate/printer.hpp"
#include "graph/lazy_tensor.hpp"

// Weights of a few bits, which stay that small on the GPU. The tiled GEMM widens them as it loads them.
namespace anybatch::cuda {

/// Null unless the kernel takes the convolution's weights as codes.
const BlockCodes* codes_of(const kernel::Conv& conv);

/// Prints the GEMM's `b_column`.
void print_coded_columns(Printer& out, const BlockCodes& format);

/// Those of kernels/coded_rows.cuh, if it takes the layer. `common` has the epilogue and the operands, and the rows of
/// A suit cp.async.
std::vector<Variant> variants_for_few_rows(const Printer& common, const kernel::Conv& conv, const BlockCodes& format);

/// Any tables, the scales, any zeros and the codes. The filters alternate in each, so that a warp's loads are adjacent.
Tensor pack_codes(const BlockCodes& format);

}  // namespace anybatch::cuda
