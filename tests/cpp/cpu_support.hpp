#pragma once

#include <gtest/gtest.h>
#include <sys/mman.h>
#include <unistd.h>

#include <functional>
#include <numeric>
#include <random>
#include <vector>

#include "interpreter/strip/targets.hpp"
// The line above must come first.
#include <hwy/targets.h>

#include "cpu/kernels/kernels.hpp"

namespace anybatch {

/// Runs `check` once for each instruction set that is compiled and that this processor has.
inline void at_each_level(const std::function<void()>& check) {
#ifdef HWY_COMPILE_ONLY_STATIC
  check();
#else
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
    SCOPED_TRACE(hwy::TargetName(target));
    cpu::restrict_instruction_set(target);
    check();
  }
  cpu::restrict_instruction_set(0);
#endif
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

/// Followed by a page that may not be touched, so that a vector which runs past its end crashes the test.
inline Tensor fenced(DType dtype, const Shape& shape) {
  const int64_t page = sysconf(_SC_PAGESIZE);
  const auto bytes = static_cast<int64_t>(element_count(shape) * size_of(dtype));
  const int64_t usable = round_up(bytes, page);
  const std::shared_ptr<void> memory(mmap(nullptr, usable + page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0),
                                     [=](void* pages) { munmap(pages, usable + page); });
  mprotect(memory.get(), usable, PROT_READ | PROT_WRITE);
  return {TensorView(dtype, shape, std::span(static_cast<const std::byte*>(memory.get()) + usable - bytes, bytes)),
          memory};
}

/// Floats in [-1, 1), or bytes over their whole range. No two calls give the same.
inline Tensor noise(DType dtype, const Shape& shape) {
  static std::minstd_rand random;
  Tensor tensor = fenced(dtype, shape);
  if (dtype == DType::f32) {
    for (float& x : tensor.mutable_values<float>()) x = static_cast<float>(random() % 65536) / 32768 - 1;
  } else {
    for (std::byte& x : tensor.mutable_bytes()) x = static_cast<std::byte>(random() >> 8);
  }
  return tensor;
}

inline int64_t dot(const Shape& index, const Strides& strides) {
  return std::inner_product(index.begin(), index.end(), strides.begin(), int64_t{0});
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
