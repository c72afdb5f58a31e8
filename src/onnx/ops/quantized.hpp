#pragma once

#include "onnx/ops/common.hpp"

// Products whose operands both come from DequantizeLinear, computed in integers. Each gives the dequantized result with
// the node's bias, or nothing if the operands do not allow it.
namespace anybatch::onnx {

std::optional<Value> convolution_of_dequantized(const NodeContext& node);
/// For MatMul, and for Gemm with neither factor nor a transposed A.
std::optional<Value> product_of_dequantized(const NodeContext& node);

/// What DequantizeLinear gives for these operands, which follow from the node's first inputs.
Operand dequantized(const NodeContext& node, const Value& codes, const Value& scale, int64_t axis, int64_t block);

}  // namespace anybatch::onnx
