#pragma once

#include <span>

#include "base/shape.hpp"

// Tensors as rows along an axis.
namespace anybatch {

Shape with_axis(Shape shape, int axis, int64_t size);
Shape without_axis(Shape shape, int axis);
Shape resized(Shape shape, int axis, int64_t size);

/// Rows [first, first + count) along axis 0, sharing the memory.
Tensor rows(const Tensor& tensor, int64_t first, int64_t count);
/// One row along axis 0, without that axis.
Tensor row(const Tensor& tensor, int64_t index);
/// Tensors of one type and shape as the rows of a new one.
Tensor stack(std::span<const Tensor> tensors);

/// Copies position `i` along `axis` of `from` to position `j` of `to`, which may be larger along any axis.
void copy_row(const TensorView& from, int64_t i, Tensor& to, int64_t j, int axis);

/// A copy of position `i` along `axis`, without that axis.
Tensor sample_of(const TensorView& batch, int axis, int64_t i);
/// `tensor` cut, or padded with zeros, at the end of each axis until it has `shape`.
Tensor with_shape(const Tensor& tensor, const Shape& shape);

/// The elements of a tensor of any type.
std::vector<float> as_floats(const TensorView& tensor);
bool identical(const TensorView& a, const TensorView& b);
bool is_finite(const TensorView& tensor);

}  // namespace anybatch
