#pragma once

#include <span>
#include <string_view>

#include "graph/graph.hpp"

// ONNX's integers of fewer than 8 bits and floats of 8 or fewer are storage formats. A graph holds their exact values
// in a wider type, and only reading a file and converting to them know the difference.
namespace anybatch::onnx {

struct NarrowType {
  /// What a float that is too large becomes, unless it saturates.
  enum class Overflow : std::uint8_t { largest, nan, infinity };

  std::int64_t code;  ///< Its TensorProto.DataType.
  int bits;
  DType held_as;
  // Of floats.
  int fraction_bits = 0;
  int bias = 0;
  double largest = 0;
  Overflow overflow = Overflow::largest;
  bool has_negative_zero = true;  ///< If not, that code is NaN.
};

constexpr std::int64_t float8_e4m3 = 17;
constexpr std::int64_t float4_e2m1 = 23;
/// The powers of two, with no sign and no zero.
constexpr std::int64_t float8_e8m0 = 24;

/// Null for any other TensorProto.DataType.
const NarrowType* narrow_type(std::int64_t code);

/// A u8 for each field of `bits` bits, which divides 8. A byte's low bits come first.
Tensor unpacked(std::span<const std::byte> bytes, int bits, const Shape& shape);
/// That of each code.
std::vector<float> values_of(const NarrowType& type);
/// The values that `bytes` hold as ONNX packs them.
Tensor decoded(const NarrowType& type, std::span<const std::byte> bytes, const Shape& shape);

/// As Cast converts: a float goes to the nearest, ties to even, and an integer keeps its low bits. `round_mode` is
/// "up", "down" or "nearest", and counts only for float8e8m0.
Value narrowed(const Value& x, const NarrowType& type, bool saturates, std::string_view round_mode = "up");
/// Whole numbers, clamped to an integer type's range.
Value clamped(const Value& x, const NarrowType& type);

}  // namespace anybatch::onnx
