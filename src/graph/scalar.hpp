#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "base/dtype.hpp"

namespace anybatch {

/// Arithmetic on single elements. Operands share one type, which is also the result's, except where noted.
///
/// Each operation rounds once, and integers wrap. f16 and bf16 are computed as f32: only a cast or a store rounds to
/// them.
enum class ScalarOp : std::uint8_t {
  // One operand.
  cast,      ///< To any type. A float goes to an integer by truncation, and anything but 0 is true.
  saturate,  ///< From f32 to an integer of 8 or 16 bits: the nearest, ties to even, clamped to the type. NaN gives 0.

  nearest_e4m3,  ///< A composite operator: the E4M3 number nearest to an f32, with ties to even, and saturating.
  e4m3_code,     ///< That number's byte, as u8. Only a Target that `multiplies_fp8` is given it.

  neg,
  abs,
  floor,
  ceil,
  round,  ///< Ties to even.
  sqrt,
  exp,
  log,
  sigmoid,
  tanh,
  erf,
  gelu,       ///< A composite operator, like the next: only a Target that `has_gelu` is given them.
  gelu_tanh,  ///< Its approximation by tanh.
  sin,
  cos,
  tan,
  asin,
  acos,
  atan,
  sinh,
  cosh,
  asinh,
  acosh,
  atanh,
  bit_not,  ///< Like the other bit operations, logical on booleans.
  // Two operands.
  add,
  sub,
  mul,
  div,  ///< Integers truncate, and give 0 for a divisor of 0.
  rem,  ///< Has the sign of the dividend, as C's % and fmod have. 0 for an integer divisor of 0.
  pow,
  min,  ///< NaN if either operand is.
  max,  ///< NaN if either operand is.
  bit_and,
  bit_or,
  bit_xor,
  shift_left,   ///< 0 for a shift by the type's width or more.
  shift_right,  ///< Of unsigned integers; likewise.
  equal,        ///< Gives a boolean, like the next two.
  less,
  less_equal,
  wrap_index,  ///< (index, size), both i64: a negative index counts from the end, and one out of range fails the run.
  // Three operands.
  fma,     ///< a * b + c.
  select,  ///< (boolean, if true, if false).
};

constexpr bool is_gelu(ScalarOp op) { return op == ScalarOp::gelu || op == ScalarOp::gelu_tanh; }
constexpr double largest_e4m3 = 448;
constexpr double smallest_normal_e4m3 = 0x1p-6;
constexpr double gelu_tanh_cubic = 0.044715;
/// Either form, in f64.
double exact_gelu(ScalarOp op, double x);

int arity(ScalarOp op);
std::string_view name_of(ScalarOp op);

/// The type that `op` gives for these operands, or an error if it does not take them. Not for cast or saturate.
DType result_type(ScalarOp op, std::span<const DType> operands);

/// Sums and products of floats are taken in an order that depends only on the sizes of one sample.
enum class ReduceOp : std::uint8_t { sum, product, min, max };

/// The operation that combines two partial results.
ScalarOp combiner(ReduceOp op);

/// One element of any type: floats use `real`, integers and booleans `integer` (u64 as its bits).
struct Literal {
  DType dtype = DType::f32;
  double real = 0;
  std::int64_t integer = 0;

  bool operator==(const Literal& other) const;
};

/// `value` as `dtype` holds it. An infinity becomes an integer type's largest or lowest value.
Literal literal(DType dtype, double value);
Literal element_of(const TensorView& tensor, std::int64_t index);
/// What reducing no elements gives.
Literal identity(ReduceOp op, DType dtype);
/// A tensor of rank 0.
Tensor to_tensor(const Literal& value);

}  // namespace anybatch
