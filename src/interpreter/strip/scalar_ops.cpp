#include <array>
#include <limits>
#include <utility>

#include "base/error.hpp"
#include "interpreter/arithmetic.hpp"
#include "interpreter/strip/ops.hpp"

namespace anybatch {

IndexOutOfRange::IndexOutOfRange(int64_t index, int64_t size)
    : Error(ErrorKind::bad_input, fmt::format("index {} is out of range for an axis of size {}", index, size)) {}

namespace strip {
namespace {

using Boolean = std::int32_t;

/// The loop that calls `F`, a lambda without captures, on elements of the types of its parameters.
template <class F, class Result, class... Arguments>
Compute loop_over(Result (F::*)(Arguments...) const) {
  return [](const Results& results, const Operand* operands) {
    [&]<std::size_t... N>(std::index_sequence<N...>) {
      // Local copies, so that stores cannot alias them. A lone operand is never broadcast, and its loop vectorises.
      const Results out = results;
      const std::array in{Operand{operands[N].data, sizeof...(N) == 1 ? -1 : operands[N].mask, operands[N].pitch}...};
      for (int64_t r = 0; r < out.rows; ++r) {
        for (int64_t i = 0; i < out.columns; ++i) *out.at<Result>(r, i) = F{}(*in[N].template at<Arguments>(r, i)...);
      }
    }(std::index_sequence_for<Arguments...>{});
  };
}

template <class F>
Compute each(F) {
  return loop_over(&F::operator());
}

template <class T>
T power(T base, T exponent) {
  if constexpr (std::is_signed_v<T>) {
    if (exponent < 0 && base != 1 && base != -1) return 0;
  }
  std::uint64_t result = 1;
  std::uint64_t square = wrapping(base);
  for (std::uint64_t bits = wrapping(exponent); bits != 0; bits >>= 1, square *= square) {
    if ((bits & 1) != 0) result *= square;
  }
  return static_cast<T>(result);
}

/// The one quotient that overflows, the lowest value over -1, traps on x86.
template <class T>
bool is_minus_one(T x) {
  return std::cmp_equal(x, -1);
}

template <class T>
T quotient(T a, T b) {
  if (is_minus_one(b)) return static_cast<T>(0 - wrapping(a));
  return b == 0 ? 0 : a / b;
}

template <class T>
bool shifts_all_out(T distance) {
  return wrapping(distance) >= 8 * sizeof(T);
}

int64_t wrapped_index(int64_t index, int64_t size) {
  if (index < -size || index >= size) throw IndexOutOfRange(index, size);
  return index < 0 ? index + size : index;
}

template <class T>
Compute integer_compute(ScalarOp op) {
  switch (op) {
    case ScalarOp::neg: return each([](T x) -> T { return 0 - wrapping(x); });
    case ScalarOp::abs: return each([](T x) -> T { return std::cmp_less(x, 0) ? 0 - wrapping(x) : x; });
    case ScalarOp::floor:
    case ScalarOp::ceil:
    case ScalarOp::round: return each([](T x) { return x; });
    case ScalarOp::bit_not: return each([](T x) -> T { return ~x; });
    case ScalarOp::div: return each([](T a, T b) { return quotient(a, b); });
    case ScalarOp::rem: return each([](T a, T b) -> T { return b == 0 || is_minus_one(b) ? 0 : a % b; });
    case ScalarOp::pow: return each([](T a, T b) { return power(a, b); });
    case ScalarOp::bit_and: return each([](T a, T b) -> T { return a & b; });
    case ScalarOp::bit_or: return each([](T a, T b) -> T { return a | b; });
    case ScalarOp::bit_xor: return each([](T a, T b) -> T { return a ^ b; });
    case ScalarOp::shift_left: return each([](T a, T b) -> T { return shifts_all_out(b) ? 0 : wrapping(a) << b; });
    case ScalarOp::shift_right: return each([](T a, T b) -> T { return shifts_all_out(b) ? 0 : a >> b; });
    case ScalarOp::wrap_index: return each([](int64_t index, int64_t size) { return wrapped_index(index, size); });
    case ScalarOp::fma: return each([](T a, T b, T c) -> T { return wrapping(a) * wrapping(b) + wrapping(c); });
    default: return nullptr;
  }
}

template <class T>
Compute float_compute(ScalarOp op) {
  switch (op) {
    case ScalarOp::neg: return each([](T x) { return -x; });
    case ScalarOp::abs: return each([](T x) { return std::abs(x); });
    case ScalarOp::floor: return each([](T x) { return std::floor(x); });
    case ScalarOp::ceil: return each([](T x) { return std::ceil(x); });
    case ScalarOp::round: return each([](T x) { return std::nearbyint(x); });
    case ScalarOp::sqrt: return each([](T x) { return std::sqrt(x); });
    case ScalarOp::exp: return each([](T x) { return std::exp(x); });
    case ScalarOp::log: return each([](T x) { return std::log(x); });
    case ScalarOp::sigmoid: return each([](T x) { return 1 / (1 + std::exp(-x)); });
    case ScalarOp::tanh: return each([](T x) { return std::tanh(x); });
    case ScalarOp::erf: return each([](T x) { return std::erf(x); });
    case ScalarOp::gelu: return each([](T x) { return static_cast<T>(exact_gelu(ScalarOp::gelu, x)); });
    case ScalarOp::gelu_tanh: return each([](T x) { return static_cast<T>(exact_gelu(ScalarOp::gelu_tanh, x)); });
    case ScalarOp::nearest_e4m3:
      return each([](T x) {
        const T step = std::ldexp(T{1}, std::ilogb(std::clamp<T>(std::abs(x), smallest_normal_e4m3, largest_e4m3)));
        return std::clamp<T>(std::nearbyint(x / step * 8) * step / 8, -largest_e4m3, largest_e4m3);
      });
    case ScalarOp::sin: return each([](T x) { return std::sin(x); });
    case ScalarOp::cos: return each([](T x) { return std::cos(x); });
    case ScalarOp::tan: return each([](T x) { return std::tan(x); });
    case ScalarOp::asin: return each([](T x) { return std::asin(x); });
    case ScalarOp::acos: return each([](T x) { return std::acos(x); });
    case ScalarOp::atan: return each([](T x) { return std::atan(x); });
    case ScalarOp::sinh: return each([](T x) { return std::sinh(x); });
    case ScalarOp::cosh: return each([](T x) { return std::cosh(x); });
    case ScalarOp::asinh: return each([](T x) { return std::asinh(x); });
    case ScalarOp::acosh: return each([](T x) { return std::acosh(x); });
    case ScalarOp::atanh: return each([](T x) { return std::atanh(x); });
    case ScalarOp::div: return each([](T a, T b) { return a / b; });
    case ScalarOp::rem: return each([](T a, T b) { return std::fmod(a, b); });
    case ScalarOp::pow: return each([](T a, T b) { return std::pow(a, b); });
    case ScalarOp::fma: return each([](T a, T b, T c) { return std::fma(a, b, c); });
    default: return nullptr;
  }
}

template <class T>
Compute any_compute(ScalarOp op) {
  switch (op) {
    case ScalarOp::add: return each([](T a, T b) { return combine(ReduceOp::sum, a, b); });
    case ScalarOp::sub: return each([](T a, T b) -> T { return wrapping(a) - wrapping(b); });
    case ScalarOp::mul: return each([](T a, T b) { return combine(ReduceOp::product, a, b); });
    case ScalarOp::min: return each([](T a, T b) { return combine(ReduceOp::min, a, b); });
    case ScalarOp::max: return each([](T a, T b) { return combine(ReduceOp::max, a, b); });
    case ScalarOp::equal: return each([](T a, T b) -> Boolean { return a == b; });
    case ScalarOp::less: return each([](T a, T b) -> Boolean { return a < b; });
    case ScalarOp::less_equal: return each([](T a, T b) -> Boolean { return a <= b; });
    case ScalarOp::select: return each([](Boolean test, T a, T b) { return test != 0 ? a : b; });
    default: break;
  }
  if constexpr (std::is_integral_v<T>) {
    return integer_compute<T>(op);
  } else {
    return float_compute<T>(op);
  }
}

/// C++ leaves a float outside an integer's range undefined. Here it is clamped, and NaN gives 0.
template <class To, class From>
To converted(From x) {
  if constexpr (std::is_floating_point_v<From> && std::is_integral_v<To>) {
    using Limits = std::numeric_limits<To>;
    if (std::isnan(x)) return 0;
    if (x <= static_cast<From>(Limits::lowest())) return Limits::lowest();
    if (x >= static_cast<From>(Limits::max())) return Limits::max();
  }
  return static_cast<To>(x);
}

template <class T, ReduceOp Op>
Fold fold_of(TotalPer per) {
  if (per == TotalPer::row) {
    return [](void* totals, const void* strip, int64_t rows, int64_t columns) {
      const T* x = static_cast<const T*>(strip);
      for (T& total : std::span(static_cast<T*>(totals), rows)) {
        for (int64_t c = 0; c < columns; ++c) total = combine(Op, total, *x++);
      }
    };
  }
  return [](void* totals, const void* strip, int64_t rows, int64_t columns) {
    const T* x = static_cast<const T*>(strip);
    for (int64_t r = 0; r < rows; ++r) {
      for (T& total : std::span(static_cast<T*>(totals), columns)) total = combine(Op, total, *x++);
    }
  };
}

/// Calls `f(T{})` with the C++ type of a lane type.
template <class F>
auto visit_lane(DType lane, F f) {
  switch (lane) {
    case DType::i32: return f(std::int32_t{});
    case DType::i64: return f(std::int64_t{});
    case DType::u64: return f(std::uint64_t{});
    case DType::f64: return f(double{});
    default: return f(float{});
  }
}

}  // namespace

Compute scalar_compute_for(ScalarOp op, DType lane) {
  const Compute compute = visit_lane(lane, [&]<class T>(T) { return any_compute<T>(op); });
  ensure(compute != nullptr, "a scalar operation is given a type that it takes");
  return compute;
}

Compute scalar_conversion(DType from, DType to) {
  if (from == DType::f16) return each([](Float16 x) { return to_float(x); });
  if (to == DType::f16) return each([](float x) { return to_f16(x); });
  if (from == DType::u32) return each([](std::uint32_t x) { return int64_t{x}; });
  if (to == DType::u32) return each([](int64_t x) { return static_cast<std::uint32_t>(x); });
  return visit_lane(from, [&]<class From>(From) {
    return visit_lane(to, []<class To>(To) { return each([](From x) { return converted<To>(x); }); });
  });
}

Fold scalar_fold_for(ReduceOp op, DType lane, TotalPer per) {
  return visit_lane(lane, [&]<class T>(T) {
    if (op == ReduceOp::sum) return fold_of<T, ReduceOp::sum>(per);
    if (op == ReduceOp::product) return fold_of<T, ReduceOp::product>(per);
    return op == ReduceOp::min ? fold_of<T, ReduceOp::min>(per) : fold_of<T, ReduceOp::max>(per);
  });
}

}  // namespace strip
}  // namespace anybatch
