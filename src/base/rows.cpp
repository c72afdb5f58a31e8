#include "base/rows.hpp"

#include <algorithm>
#include <cstring>

#include "base/dtype.hpp"
#include "base/error.hpp"

namespace anybatch {
namespace {

/// A box of `sizes` in two arrays, whose strides are in bytes.
struct Box {
  Shape sizes;
  Strides from;
  Strides to;
  int64_t run = 0;  ///< The bytes that lie together at each position.

  void copy(const std::byte* source, std::byte* target, std::size_t axis) const {
    if (axis == sizes.size()) {
      std::memcpy(target, source, run);
      return;
    }
    for (int64_t i = 0; i < sizes[axis]; ++i) copy(source + i * from[axis], target + i * to[axis], axis + 1);
  }
};

Strides byte_strides(const TensorView& tensor) {
  Strides strides = dense_strides(tensor.shape());
  for (int64_t& stride : strides) stride *= static_cast<int64_t>(size_of(tensor.dtype()));
  return strides;
}

/// The box starts at these offsets, in bytes. Its innermost axes go in one piece where both tensors have them whole.
void copy_box(const Shape& sizes, const TensorView& from, int64_t source, Tensor& to, int64_t target) {
  Box box{sizes, byte_strides(from), byte_strides(to), static_cast<int64_t>(size_of(from.dtype()))};
  while (!box.sizes.empty() && box.from[box.sizes.size() - 1] == box.run && box.to[box.sizes.size() - 1] == box.run) {
    box.run *= box.sizes.back();
    box.sizes.pop_back();
  }
  box.copy(from.bytes().data() + source, to.mutable_bytes().data() + target, 0);
}

/// A float is an infinity or NaN if all the bits of its exponent are set.
template <class Bits>
bool no_full_exponent(std::span<const std::byte> bytes, Bits exponent) {
  Bits found = 0;
  for (std::size_t at = 0; at < bytes.size(); at += sizeof(Bits)) {
    Bits bits = 0;
    std::memcpy(&bits, &bytes[at], sizeof(Bits));
    found |= static_cast<Bits>((bits & exponent) == exponent);
  }
  return found == 0;
}

}  // namespace

Shape with_axis(Shape shape, int axis, int64_t size) {
  shape.insert(shape.begin() + axis, size);
  return shape;
}

Shape without_axis(Shape shape, int axis) {
  shape.erase(shape.begin() + axis);
  return shape;
}

Shape resized(Shape shape, int axis, int64_t size) {
  shape.at(axis) = size;
  return shape;
}

Tensor rows(const Tensor& tensor, int64_t first, int64_t count) {
  const int64_t total = tensor.shape().at(0);
  if (count == total) return tensor;
  const std::size_t row_bytes = tensor.bytes().size() / total;
  return {TensorView(tensor.dtype(), resized(tensor.shape(), 0, count),
                     tensor.bytes().subspan(first * row_bytes, count * row_bytes), tensor.memory()),
          std::make_shared<Tensor>(tensor)};
}

Tensor row(const Tensor& tensor, int64_t index) {
  return rows(tensor, index, 1).reshaped(without_axis(tensor.shape(), 0));
}

Tensor stack(std::span<const Tensor> tensors) {
  const Shape shape = with_axis(tensors.front().shape(), 0, std::ssize(tensors));
  if (tensors.size() == 1) return tensors.front().reshaped(shape);
  Tensor stacked(tensors.front().dtype(), shape);
  auto next = stacked.mutable_bytes().begin();
  for (const Tensor& tensor : tensors) next = std::ranges::copy(tensor.bytes(), next).out;
  return stacked;
}

void copy_row(const TensorView& from, int64_t i, Tensor& to, int64_t j, int axis) {
  if (from.size() > 0)
    copy_box(resized(from.shape(), axis, 1), from, i * byte_strides(from)[axis], to, j * byte_strides(to)[axis]);
}

Tensor sample_of(const TensorView& batch, int axis, int64_t i) {
  Tensor sample(batch.dtype(), resized(batch.shape(), axis, 1));
  copy_row(batch, i, sample, 0, axis);
  return sample.reshaped(without_axis(sample.shape(), axis));
}

Tensor with_shape(const Tensor& tensor, const Shape& shape) {
  if (tensor.shape() == shape) return tensor;
  ensure(tensor.shape().size() == shape.size(), "a tensor is cut or padded to its own rank");
  Tensor result = Tensor::zeros(tensor.dtype(), shape);
  Shape overlap(shape.size());
  std::ranges::transform(tensor.shape(), shape, overlap.begin(), std::ranges::min);
  if (element_count(overlap) > 0) copy_box(overlap, tensor, 0, result, 0);
  return result;
}

std::vector<float> as_floats(const TensorView& tensor) {
  std::vector<float> values(tensor.size());
  visit_dtype(tensor.dtype(), [&]<class T>(std::type_identity<T>) {
    std::ranges::transform(tensor.values<T>(), values.begin(), [](T x) {
      if constexpr (std::is_arithmetic_v<T>) {
        return static_cast<float>(x);
      } else {
        return to_float(x);
      }
    });
  });
  return values;
}

bool identical(const TensorView& a, const TensorView& b) {
  return a.shape() == b.shape() && std::ranges::equal(a.bytes(), b.bytes());
}

bool is_finite(const TensorView& tensor) {
  switch (tensor.dtype()) {
    case DType::f16: return no_full_exponent<std::uint16_t>(tensor.bytes(), 0x7C00);
    case DType::bf16: return no_full_exponent<std::uint16_t>(tensor.bytes(), 0x7F80);
    case DType::f32: return no_full_exponent<std::uint32_t>(tensor.bytes(), 0x7F80'0000);
    case DType::f64: return no_full_exponent<std::uint64_t>(tensor.bytes(), 0x7FF0'0000'0000'0000);
    default: return true;
  }
}

}  // namespace anybatch
