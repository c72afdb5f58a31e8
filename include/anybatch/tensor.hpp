#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

namespace anybatch {

enum class DType : std::uint8_t { boolean, u8, i8, u16, i16, u32, i32, u64, i64, f16, bf16, f32, f64 };

/// The bits of a 16-bit float, for which C++20 has no type.
struct Float16 {
  std::uint16_t bits;
};
struct BFloat16 {
  std::uint16_t bits;
};

std::size_t size_of(DType dtype);
/// NumPy's name for the type, such as "float32".
std::string_view name_of(DType dtype);

template <class Element>
constexpr DType dtype_of() {
  using T = std::remove_cv_t<Element>;
  if constexpr (std::is_same_v<T, bool>) {
    return DType::boolean;
  } else if constexpr (std::is_same_v<T, Float16>) {
    return DType::f16;
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return DType::bf16;
  } else if constexpr (std::is_floating_point_v<T>) {
    return sizeof(T) == 4 ? DType::f32 : DType::f64;
  } else if constexpr (std::is_signed_v<T>) {
    return sizeof(T) == 1 ? DType::i8 : sizeof(T) == 2 ? DType::i16 : sizeof(T) == 4 ? DType::i32 : DType::i64;
  } else {
    static_assert(std::is_unsigned_v<T>, "a tensor holds booleans, integers or floats");
    return sizeof(T) == 1 ? DType::u8 : sizeof(T) == 2 ? DType::u16 : sizeof(T) == 4 ? DType::u32 : DType::u64;
  }
}

using Shape = std::vector<std::int64_t>;

/// Where a tensor lies. The addresses of `gpu` memory are CUDA's, such as cudaMalloc gives: the host cannot read them.
enum class Memory : std::uint8_t { host, gpu };

/// A dense row-major array that someone else owns.
class TensorView {
 public:
  TensorView() = default;
  /// Throws unless `bytes` is exactly as long as `dtype` and `shape` need.
  TensorView(DType dtype, Shape shape, std::span<const std::byte> bytes, Memory memory = Memory::host);
  template <class T, std::size_t Extent>
  TensorView(std::span<T, Extent> values, Shape shape, Memory memory = Memory::host)
      : TensorView(dtype_of<T>(), std::move(shape), std::as_bytes(values), memory) {}

  DType dtype() const { return dtype_; }
  const Shape& shape() const { return shape_; }
  std::int64_t size() const { return static_cast<std::int64_t>(bytes_.size() / size_of(dtype_)); }
  std::span<const std::byte> bytes() const { return bytes_; }
  Memory memory() const { return memory_; }

  /// Throws unless T is the tensor's type and the tensor is on the host.
  template <class T>
  std::span<const T> values() const {
    require(dtype_of<T>());
    return {reinterpret_cast<const T*>(bytes_.data()), bytes_.size() / sizeof(T)};
  }

 private:
  void require(DType dtype) const;

  DType dtype_ = DType::f32;
  Memory memory_ = Memory::host;
  Shape shape_ = Shape(1, 0);
  std::span<const std::byte> bytes_;
};

/// A dense row-major array that keeps its memory alive. Copies share that memory.
class Tensor : public TensorView {
 public:
  Tensor() = default;
  /// On the host. The values are left unset.
  Tensor(DType dtype, const Shape& shape);
  /// Shares the memory of `view`, which `owner` keeps alive.
  Tensor(TensorView view, std::shared_ptr<const void> owner) : TensorView(std::move(view)), owner_(std::move(owner)) {}

  static Tensor zeros(DType dtype, const Shape& shape);
  /// Throws unless `view` is on the host.
  static Tensor copy_of(const TensorView& view);

  /// The same memory under another shape with as many elements.
  Tensor reshaped(Shape shape) const { return {TensorView(dtype(), std::move(shape), bytes(), memory()), owner_}; }

  std::span<std::byte> mutable_bytes() { return {const_cast<std::byte*>(bytes().data()), bytes().size()}; }
  template <class T>
  std::span<T> mutable_values() {
    const std::span<const T> all = values<T>();
    return {const_cast<T*>(all.data()), all.size()};
  }

 private:
  std::shared_ptr<const void> owner_;
};

}  // namespace anybatch
