#include "base/dtype.hpp"

#include <array>
#include <bit>
#include <cmath>

namespace anybatch {

#if defined(__aarch64__)
using NativeHalf = __fp16;  // Before version 13, GCC has no _Float16 in C++ for Arm.
#else
using NativeHalf = _Float16;
#endif

std::size_t size_of(DType dtype) {
  return visit_dtype(dtype, []<class T>(std::type_identity<T>) { return sizeof(T); });
}

std::string_view name_of(DType dtype) {
  static constexpr std::array names{"bool",   "uint8", "int8",    "uint16",   "int16",   "uint32", "int32",
                                    "uint64", "int64", "float16", "bfloat16", "float32", "float64"};
  return names.at(static_cast<std::size_t>(dtype));
}

Float16 to_f16(float value) {
  const float size = std::abs(value);
  if (size < smallest_normal_f16 || size > largest_f16 || std::isnan(size))
    return std::bit_cast<Float16>(static_cast<NativeHalf>(value));
  // On x86 that cast is done in software, and would take a third of the time to load an FP16 engine.
  const std::uint32_t bits = std::bit_cast<std::uint32_t>(size) - ((127 - 15) << 23);
  const std::uint32_t sign = std::bit_cast<std::uint32_t>(value) >> 16 & 0x8000;
  return {static_cast<std::uint16_t>(sign | (bits + 0xFFF + (bits >> 13 & 1)) >> 13)};
}

float to_float(Float16 value) { return static_cast<float>(std::bit_cast<NativeHalf>(value)); }

BFloat16 to_bf16(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  if (std::isnan(value)) return {static_cast<std::uint16_t>(bits >> 16 | 0x40)};
  return {static_cast<std::uint16_t>((bits + 0x7FFF + (bits >> 16 & 1)) >> 16)};
}

float to_float(BFloat16 value) { return std::bit_cast<float>(static_cast<std::uint32_t>(value.bits) << 16); }

}  // namespace anybatch
