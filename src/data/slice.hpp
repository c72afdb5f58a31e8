#pragma once

#include <cstdint>

#include "anybatch/tensor.hpp"

namespace anybatch {

/// A copy of position `i` along `axis`, without that axis.
Tensor sample_of(const TensorView& batch, int axis, std::int64_t i);

/// `tensor` cut, or padded with zeros, at the end of each axis until it has `shape`.
Tensor with_shape(const Tensor& tensor, const Shape& shape);

}  // namespace anybatch
