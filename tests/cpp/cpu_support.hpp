#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <random>
#include <vector>

#include "eval/targets.hpp"
// The line above must come first.
#include <hwy/targets.h>

#include "base/shape.hpp"

namespace anybatch {

/// Runs `check` once for each instruction set that is compiled and that this processor has.
inline void at_each_level(const std::function<void()>& check) {
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
    SCOPED_TRACE(hwy::TargetName(target));
    hwy::SetSupportedTargetsForTest(target);
    check();
  }
  hwy::SetSupportedTargetsForTest(0);
}

template <class T>
Tensor tensor_of(const std::vector<T>& values, const Shape& shape) {
  return Tensor::copy_of(TensorView(std::span(values), shape));
}

template <class T>
Tensor tensor_of(const std::vector<T>& values) {
  return tensor_of(values, {std::ssize(values)});
}

template <class T>
std::vector<T> values_of(const Tensor& tensor) {
  return {tensor.values<T>().begin(), tensor.values<T>().end()};
}

/// Floats in [-1, 1), or bytes over their whole range. No two calls give the same.
inline Tensor noise(DType dtype, const Shape& shape) {
  static std::minstd_rand random;  // NOLINT(cert-msc32-c,cert-msc51-cpp): a failure must repeat.
  Tensor tensor(dtype, shape);
  if (dtype == DType::f32) {
    for (float& x : tensor.mutable_values<float>()) x = static_cast<float>(random() % 65536) / 32768 - 1;
  } else {
    for (std::byte& x : tensor.mutable_bytes()) x = static_cast<std::byte>(random() >> 8);
  }
  return tensor;
}

/// Calls `f` with each index of `shape`, in row-major order.
inline void for_each_index(const Shape& shape, const std::function<void(const Shape&)>& f) {
  Shape index(shape.size());
  for (int64_t left = element_count(shape); left > 0; --left) {
    f(index);
    for (std::size_t axis = shape.size(); axis-- > 0 && ++index[axis] == shape[axis];) index[axis] = 0;
  }
}

}  // namespace anybatch
