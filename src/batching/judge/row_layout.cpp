#include "batching/judge/row_layout.hpp"

#include <algorithm>
#include <cmath>

#include "base/dtype.hpp"
#include "base/rows.hpp"
#include "builder/build.hpp"

namespace anybatch::engine {
namespace {

/// The box of this shape that begins at `first` along `axis`, and at 0 along the others.
Tensor box_of(const Tensor& tensor, const Shape& shape, int axis, int64_t first) {
  const Strides strides = dense_strides(tensor.shape());
  return *apply(op::View{shape, strides, first * strides[axis]}, {constant(tensor)}).constant();
}

}  // namespace

bool close(const Tensor& got, const Tensor& own) {
  if (got.shape() != own.shape()) return false;
  const std::vector<float> x = as_floats(own);
  const std::vector<float> y = as_floats(got);
  float largest = 0;
  for (const float value : x) largest = std::isfinite(value) ? std::max(largest, std::abs(value)) : largest;
  const float tolerance = largest * (is_half(own.dtype()) ? 1e-2F : is_float(own.dtype()) ? 1e-4F : 0);
  return std::ranges::equal(x, y, [&](float a, float b) {
    return a == b || std::abs(a - b) <= tolerance || (std::isnan(a) && std::isnan(b));
  });
}

bool RowLayout::fits(const Tensor& batch, std::span<const Tensor> rows) const {
  if (kind == Kind::common) return std::ranges::all_of(rows, [&](const Tensor& own) { return close(batch, own); });
  if (axis >= std::ssize(batch.shape())) return false;
  Shape largest(batch.shape().size(), 0);
  int64_t first = 0;
  for (const Tensor& alone : rows) {
    const Tensor own = kind == Kind::stacked ? alone.reshaped(with_axis(alone.shape(), 0, 1)) : alone;
    const Shape& shape = own.shape();
    if (shape.size() != largest.size() || (kind != Kind::end_to_end && shape[axis] != 1)) return false;
    std::ranges::transform(resized(shape, axis, first + shape[axis]), largest, largest.begin(), std::ranges::max);
    if (!std::ranges::equal(largest, batch.shape(), std::less_equal())) return false;
    if (!close(box_of(batch, shape, axis, first), own)) return false;
    first += shape[axis];
  }
  return largest == batch.shape();
}

std::optional<Tensor> RowLayout::first_row(const Tensor& batch, int64_t count) const {
  if (kind == Kind::common) return batch;
  if (axis >= std::ssize(batch.shape()) || batch.shape()[axis] % count != 0) return std::nullopt;
  return kind == Kind::stacked ? row(batch, 0) : part(batch, axis, 0, count);
}

Tensor part(const Tensor& tensor, int axis, int64_t index, int64_t count) {
  const int64_t size = tensor.shape()[axis] / count;
  return box_of(tensor, resized(tensor.shape(), axis, size), axis, index * size);
}

}  // namespace anybatch::engine
