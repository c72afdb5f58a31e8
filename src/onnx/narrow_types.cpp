#include "onnx/narrow_types.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

#include "builder/functions.hpp"

namespace anybatch::onnx {
namespace {

using Overflow = NarrowType::Overflow;

constexpr auto narrow_types = std::to_array<NarrowType>({
    {float8_e4m3, 8, DType::f32, 3, 7, 448, Overflow::nan},
    {18, 8, DType::f32, 3, 8, 240, Overflow::nan, false},     // float8e4m3fnuz
    {19, 8, DType::f32, 2, 15, 57344, Overflow::infinity},    // float8e5m2
    {20, 8, DType::f32, 2, 16, 57344, Overflow::nan, false},  // float8e5m2fnuz
    {21, 4, DType::u8},                                       // uint4
    {22, 4, DType::i8},                                       // int4
    {float4_e2m1, 4, DType::f32, 1, 1, 6},
    {float8_e8m0, 8, DType::f32, 0, 127, 0x1p127, Overflow::nan},
    {25, 2, DType::u8},  // uint2
    {26, 2, DType::i8},  // int2
});

double lowest_integer(const NarrowType& type) { return type.held_as == DType::i8 ? -(1 << (type.bits - 1)) : 0; }

double value_of(const NarrowType& type, int code) {
  const int sign_bit = 1 << (type.bits - 1);
  if (type.held_as != DType::f32) return type.held_as == DType::i8 && code >= sign_bit ? code - 2 * sign_bit : code;
  if (type.code == float8_e8m0) return code == UINT8_MAX ? NAN : std::ldexp(1.0, code - type.bias);
  if (code == sign_bit && !type.has_negative_zero) return NAN;
  const int one = 1 << type.fraction_bits;
  const int exponent = code % sign_bit / one;
  const int fraction = code % one;
  double size = std::ldexp(exponent > 0 ? one + fraction : fraction, std::max(exponent, 1) - type.bias) / one;
  if (size > type.largest) size = type.overflow == Overflow::infinity && fraction == 0 ? INFINITY : NAN;
  return code >= sign_bit ? -size : size;
}

/// The largest power of two that is not above `size`, from 2^least to at least `most`. A search is exact on every
/// device, which a logarithm is not.
Value power_below(const Value& size, int least, double most) {
  Value power = like(size, std::ldexp(1.0, least));
  for (unsigned leap = std::bit_floor(static_cast<unsigned>(std::ilogb(most) - least)); leap > 0; leap /= 2) {
    const Value higher = power * std::ldexp(1.0, static_cast<int>(leap));
    power = where(less_equal(higher, size), higher, power);
  }
  return power;
}

Value to_power_of_two(const Value& x, const NarrowType& type, bool saturates, std::string_view mode) {
  const Value size = abs(cast(x, DType::f64));
  Value power = power_below(size, -type.bias, type.largest);
  if (mode != "down") power = where(mode == "up" ? less(power, size) : less_equal(power * 1.5, size), power * 2, power);
  const Value fits = saturates ? equal(size, size) : less_equal(power, like(size, type.largest)) & is_positive(size);
  return cast(where(fits, min(power, type.largest), like(size, NAN)), type.held_as);
}

}  // namespace

const NarrowType* narrow_type(int64_t code) {
  const auto* found = std::ranges::find(narrow_types, code, &NarrowType::code);
  return found != narrow_types.end() ? found : nullptr;
}

Tensor unpacked(std::span<const std::byte> bytes, int bits, const Shape& shape) {
  Tensor fields(DType::u8, shape);
  const auto mask = static_cast<std::byte>((1 << bits) - 1);
  std::size_t position = 0;
  for (std::byte& field : fields.mutable_bytes()) {
    field = (bytes[position / 8] >> (position % 8)) & mask;
    position += bits;
  }
  return fields;
}

std::vector<float> values_of(const NarrowType& type) {
  std::vector<float> values(1 << type.bits);
  for (int code = 0; code < std::ssize(values); ++code) values[code] = static_cast<float>(value_of(type, code));
  return values;
}

Tensor decoded(const NarrowType& type, std::span<const std::byte> bytes, const Shape& shape) {
  const Tensor codes = unpacked(bytes, type.bits, shape);
  Tensor values(type.held_as, shape);
  const auto look_up = [&]<class T>(std::span<T> results) {
    const std::vector<float> table = values_of(type);
    std::ranges::transform(codes.values<std::uint8_t>(), results.begin(),
                           [&](auto code) { return static_cast<T>(table[code]); });
  };
  if (type.held_as == DType::f32) look_up(values.mutable_values<float>());
  if (type.held_as == DType::i8) look_up(values.mutable_values<std::int8_t>());
  return type.held_as == DType::u8 ? codes : values;
}

Value narrowed(const Value& x, const NarrowType& type, bool saturates, std::string_view round_mode) {
  if (type.held_as != DType::f32 && is_float(x.dtype())) {
    // ONNX leaves the result undefined out of range, where its reference gives 0.
    const Value fits =
        less(like(x, lowest_integer(type) - 1), x) & less(x, like(x, lowest_integer(type) + (1 << type.bits)));
    return cast(where(fits, x, like(x, 0)), type.held_as);
  }
  if (type.held_as != DType::f32) {
    const Value above_lowest = cast(x, DType::i64) - lowest_integer(type);
    return cast((above_lowest & like(above_lowest, (1 << type.bits) - 1)) + lowest_integer(type), type.held_as);
  }
  if (type.code == float8_e8m0) return to_power_of_two(x, type, saturates, round_mode);
  const Value real = cast(x, std::max(x.dtype(), DType::f32));
  if (type.code == float8_e4m3 && saturates && real.dtype() == DType::f32) return map(ScalarOp::nearest_e4m3, {real});
  const Value step = power_below(abs(real), 1 - type.bias, type.largest) * std::ldexp(1.0, -type.fraction_bits);
  Value nearest = round(real / step) * step;
  if (!type.has_negative_zero) nearest = where(equal(nearest, like(real, 0)), like(real, 0), nearest);
  if (saturates || type.overflow == Overflow::largest) {
    return cast(clamp(nearest, -type.largest, type.largest), type.held_as);
  }
  const Value overflowed = nearest * (type.overflow == Overflow::infinity ? INFINITY : NAN);
  return cast(where(less_equal(abs(nearest), like(real, type.largest)), nearest, overflowed), type.held_as);
}

Value clamped(const Value& x, const NarrowType& type) {
  return saturate(clamp(x, lowest_integer(type), lowest_integer(type) + (1 << type.bits) - 1), type.held_as);
}

}  // namespace anybatch::onnx
