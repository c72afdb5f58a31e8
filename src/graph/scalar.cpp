#include "graph/scalar.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>
#include <numbers>

#include "base/error.hpp"

namespace anybatch {
namespace {

bool takes(ScalarOp op, DType dtype) {
  using enum ScalarOp;
  if (op >= floor && op <= atanh) return is_float(dtype);
  switch (op) {
    case fma: return is_float(dtype);
    case nearest_e4m3:
    case e4m3_code: return dtype == DType::f32;
    case bit_not:
    case bit_and:
    case bit_or:
    case bit_xor: return !is_float(dtype);
    case shift_left:
    case shift_right: return is_integer(dtype);
    case wrap_index: return dtype == DType::i64;
    case min:
    case max:
    case equal:
    case less:
    case less_equal:
    case select: return true;
    default: return dtype != DType::boolean;
  }
}

template <class T>
Literal literal_of(T value) {
  if constexpr (std::is_class_v<T>) {
    return {.dtype = dtype_of<T>(), .real = to_float(value)};
  } else if constexpr (std::is_floating_point_v<T>) {
    return {.dtype = dtype_of<T>(), .real = value};
  } else {
    return {.dtype = dtype_of<T>(), .integer = static_cast<std::int64_t>(value)};
  }
}

template <class T>
T from_real(double value) {
  if constexpr (std::is_same_v<T, Float16>) {
    return to_f16(static_cast<float>(value));
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return to_bf16(static_cast<float>(value));
  } else if constexpr (std::is_floating_point_v<T>) {
    return static_cast<T>(value);
  } else {
    using Limits = std::numeric_limits<T>;
    if (value >= static_cast<double>(Limits::max())) return Limits::max();
    if (value <= static_cast<double>(Limits::lowest())) return Limits::lowest();
    return std::isnan(value) ? T{} : static_cast<T>(value);
  }
}

}  // namespace

double exact_gelu(ScalarOp op, double x) {
  using std::numbers::sqrt2;
  if (op == ScalarOp::gelu) return x / 2 * std::erfc(-x / sqrt2);
  return x / (1 + std::exp(-2 * sqrt2 * std::numbers::inv_sqrtpi * (x + gelu_tanh_cubic * x * x * x)));
}

int arity(ScalarOp op) {
  if (op >= ScalarOp::fma) return 3;
  return op >= ScalarOp::add ? 2 : 1;
}

std::string_view name_of(ScalarOp op) {
  static constexpr std::array names{
      "cast",       "saturate",    "nearest_e4m3", "e4m3_code", "neg",        "abs",        "floor",  "ceil",
      "round",      "sqrt",        "exp",          "log",       "sigmoid",    "tanh",       "erf",    "gelu",
      "gelu_tanh",  "sin",         "cos",          "tan",       "asin",       "acos",       "atan",   "sinh",
      "cosh",       "asinh",       "acosh",        "atanh",     "bit_not",    "add",        "sub",    "mul",
      "div",        "rem",         "pow",          "min",       "max",        "bit_and",    "bit_or", "bit_xor",
      "shift_left", "shift_right", "equal",        "less",      "less_equal", "wrap_index", "fma",    "select"};
  static_assert(names.size() == static_cast<std::size_t>(ScalarOp::select) + 1);
  return names.at(static_cast<std::size_t>(op));
}

DType result_type(ScalarOp op, std::span<const DType> operands) {
  ensure(std::ssize(operands) == arity(op), "a scalar operation has its number of operands");
  if (op == ScalarOp::select) {
    if (operands[0] != DType::boolean) {
      throw Error(ErrorKind::bad_model, fmt::format("a condition must be bool, not {}", name_of(operands[0])));
    }
    operands = operands.subspan(1);
  }
  const DType dtype = operands.front();
  for (const DType other : operands) {
    if (other == dtype) continue;
    throw Error(ErrorKind::bad_model,
                fmt::format("the operands of '{}' are {} and {}", name_of(op), name_of(dtype), name_of(other)));
  }
  if (!takes(op, dtype)) {
    throw Error(ErrorKind::bad_model, fmt::format("'{}' is not defined for {}", name_of(op), name_of(dtype)));
  }
  if (op == ScalarOp::e4m3_code) return DType::u8;
  return op >= ScalarOp::equal && op <= ScalarOp::less_equal ? DType::boolean : dtype;
}

ScalarOp combiner(ReduceOp op) {
  static constexpr std::array combiners{ScalarOp::add, ScalarOp::mul, ScalarOp::min, ScalarOp::max};
  return combiners.at(static_cast<std::size_t>(op));
}

bool Literal::operator==(const Literal& other) const {
  return dtype == other.dtype && integer == other.integer &&
         std::bit_cast<std::uint64_t>(real) == std::bit_cast<std::uint64_t>(other.real);
}

Literal literal(DType dtype, double value) {
  return visit_dtype(dtype, [&]<class T>(std::type_identity<T>) { return literal_of(from_real<T>(value)); });
}

Literal element_of(const TensorView& tensor, std::int64_t index) {
  return visit_dtype(tensor.dtype(),
                     [&]<class T>(std::type_identity<T>) { return literal_of(tensor.values<T>()[index]); });
}

Literal identity(ReduceOp op, DType dtype) {
  constexpr double infinity = std::numeric_limits<double>::infinity();
  static constexpr std::array identities{0.0, 1.0, infinity, -infinity};
  return literal(dtype, identities.at(static_cast<std::size_t>(op)));
}

Tensor to_tensor(const Literal& value) {
  Tensor tensor(value.dtype, {});
  visit_dtype(value.dtype, [&]<class T>(std::type_identity<T>) {
    if constexpr (std::is_integral_v<T>) {
      tensor.mutable_values<T>()[0] = static_cast<T>(value.integer);
    } else {
      tensor.mutable_values<T>()[0] = from_real<T>(value.real);
    }
  });
  return tensor;
}

}  // namespace anybatch
