#pragma once

#include "onnx/ops/common.hpp"

// Products whose operands both come from DequantizeLinear, computed in integers. Each gives the dequantized result with
// the node's bias, or nothing if the operands do not allow it.
namespace anybatch::onnx {

std::optional<Value> convolution_of_dequantized(const NodeContext& node);
/// For MatMul, and for Gemm with neither factor nor a transposed A.
std::optional<Value> product_of_dequantized(const NodeContext& node);

/// The codes of a matrix that was dequantized in blocks along `depth_axis`, if kernels can take them as they are.
std::optional<BlockCodes> block_codes_of(const Operand& matrix, int depth_axis);

}  // namespace anybatch::onnx
