#pragma once

#include "onnx/ops/common.hpp"

namespace anybatch::onnx {

/// x [n, c, ...] pooled as the node's attributes say.
Value average_pool(const NodeContext& node, const Value& x);
Value global_average_pool(const Value& x);

}  // namespace anybatch::onnx
