#pragma once

#include <cstdint>
#include <type_traits>

#include "anybatch/tensor.hpp"

namespace anybatch {

constexpr bool is_float(DType t) { return t >= DType::f16; }
constexpr bool is_half(DType t) { return t == DType::f16 || t == DType::bf16; }
constexpr bool is_integer(DType t) { return t != DType::boolean && !is_float(t); }
constexpr bool is_byte(DType t) { return t == DType::u8 || t == DType::i8; }
constexpr bool is_unsigned(DType t) { return t == DType::u8 || t == DType::u16 || t == DType::u32 || t == DType::u64; }

constexpr float largest_f16 = 65504.0F;
constexpr float smallest_normal_f16 = 0x1p-14F;

/// Round to nearest, ties to even; too large a value becomes an infinity.
Float16 to_f16(float value);
BFloat16 to_bf16(float value);
float to_float(Float16 value);
float to_float(BFloat16 value);

/// Calls `f(std::type_identity<T>{})` with the C++ type that stores `dtype`.
template <class F>
decltype(auto) visit_dtype(DType dtype, F&& f) {
  switch (dtype) {
    case DType::boolean: return f(std::type_identity<bool>{});
    case DType::u8: return f(std::type_identity<std::uint8_t>{});
    case DType::i8: return f(std::type_identity<std::int8_t>{});
    case DType::u16: return f(std::type_identity<std::uint16_t>{});
    case DType::i16: return f(std::type_identity<std::int16_t>{});
    case DType::u32: return f(std::type_identity<std::uint32_t>{});
    case DType::i32: return f(std::type_identity<std::int32_t>{});
    case DType::u64: return f(std::type_identity<std::uint64_t>{});
    case DType::i64: return f(std::type_identity<std::int64_t>{});
    case DType::f16: return f(std::type_identity<Float16>{});
    case DType::bf16: return f(std::type_identity<BFloat16>{});
    case DType::f64: return f(std::type_identity<double>{});
    case DType::f32: break;
  }
  return f(std::type_identity<float>{});
}

}  // namespace anybatch
