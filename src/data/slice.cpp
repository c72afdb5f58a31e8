#include "data/slice.hpp"

#include <algorithm>

#include "base/error.hpp"
#include "base/shape.hpp"

namespace anybatch {
namespace {

void copy_overlap(std::span<const std::byte> from, std::span<const int64_t> from_shape, std::span<std::byte> to,
                  std::span<const int64_t> to_shape) {
  if (from.empty() || to.empty() || std::ranges::equal(from_shape.subspan(1), to_shape.subspan(1))) {
    std::copy_n(from.begin(), std::min(from.size(), to.size()), to.begin());
    return;
  }
  const std::size_t from_step = from.size() / from_shape[0];
  const std::size_t to_step = to.size() / to_shape[0];
  for (int64_t i = 0; i < std::min(from_shape[0], to_shape[0]); ++i) {
    copy_overlap(from.subspan(i * from_step, from_step), from_shape.subspan(1), to.subspan(i * to_step, to_step),
                 to_shape.subspan(1));
  }
}

}  // namespace

Tensor sample_of(const TensorView& batch, int axis, int64_t i) {
  Shape shape = batch.shape();
  const int64_t count = shape.at(axis);
  shape.erase(shape.begin() + axis);
  Tensor sample(batch.dtype(), shape);
  const int64_t runs = element_count(Shape(shape.begin(), shape.begin() + axis));
  for (int64_t r = 0; r < runs; ++r) {
    const int64_t run = std::ssize(sample.bytes()) / runs;
    std::ranges::copy(batch.bytes().subspan((r * count + i) * run, run), sample.mutable_bytes().begin() + r * run);
  }
  return sample;
}

Tensor with_shape(const Tensor& tensor, const Shape& shape) {
  if (tensor.shape() == shape) return tensor;
  ensure(tensor.shape().size() == shape.size(), "a tensor is cut or padded to its own rank");
  Tensor result = Tensor::zeros(tensor.dtype(), shape);
  copy_overlap(tensor.bytes(), tensor.shape(), result.mutable_bytes(), shape);
  return result;
}

}  // namespace anybatch
