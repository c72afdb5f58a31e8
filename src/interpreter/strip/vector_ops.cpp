#include <algorithm>
#include <array>
#include <utility>

#include "interpreter/strip/formula.hpp"
#include "interpreter/strip/ops.hpp"
#include "interpreter/strip/targets.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "interpreter/strip/vector_ops.cpp"
#include <hwy/foreach_target.h>

// Only after that one, which includes this file once for each instruction set.
#include <hwy/contrib/math/math-inl.h>

#include "interpreter/strip/vector_math-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace anybatch::HWY_NAMESPACE {
namespace {

using std::int32_t;
using strip::Compute;
using strip::Operand;
using strip::Results;

static_assert(strip::unit % lanes == 0);

template <class F, class... Arguments, std::size_t... N>
HWY_INLINE void apply(std::index_sequence<N...>, const Results& results, const Operand* operands) {
  // Local copies, so that stores cannot alias them.
  const Results out = results;
  const std::array<Operand, sizeof...(N)> in{operands[N]...};
  constexpr int64_t step = std::min<int64_t>(2 * lanes, strip::unit);  // Two vectors share the loop's overhead.
  for (int64_t r = 0; r < out.rows; ++r) {
    for (int64_t i = 0; i < out.columns; i += step) {
      for (int64_t lane = 0; lane < step; lane += lanes) {
        auto y = F{}(hn::LoadU(hn::DFromV<Arguments>(), in[N].template at<hn::TFromV<Arguments>>(r, i) + lane)...);
        hn::StoreU(y, hn::DFromV<decltype(y)>(), out.at<hn::TFromV<decltype(y)>>(r, i) + lane);
      }
    }
  }
}

template <class F, class... Arguments>
void loop(const Results& results, const Operand* operands) {
  apply<F, Arguments...>(std::index_sequence_for<Arguments...>{}, results, operands);
}

template <class F, class Result, class... Arguments>
Compute loop_over(Result (F::*)(Arguments...) const) {
  return loop<F, Arguments...>;
}

/// The loop that calls `F`, a lambda without captures, on vectors of the types of its parameters.
template <class F>
Compute each(F) {
  return loop_over(&F::operator());
}

template <class Mask>
HWY_INLINE Ints boolean(Mask mask) {
  return hn::IfThenElseZero(hn::RebindMask(ints, mask), splat(1));
}

template <class V>
Compute any_compute(ScalarOp op) {
  switch (op) {
    case ScalarOp::neg: return each([](V x) HWY_ATTR { return hn::Neg(x); });
    case ScalarOp::abs: return each([](V x) HWY_ATTR { return hn::Abs(x); });
    case ScalarOp::add: return each([](V a, V b) HWY_ATTR { return a + b; });
    case ScalarOp::sub: return each([](V a, V b) HWY_ATTR { return a - b; });
    case ScalarOp::mul: return each([](V a, V b) HWY_ATTR { return a * b; });
    case ScalarOp::min: return each([](V a, V b) HWY_ATTR { return minimum(a, b); });
    case ScalarOp::max: return each([](V a, V b) HWY_ATTR { return maximum(a, b); });
    case ScalarOp::equal: return each([](V a, V b) HWY_ATTR { return boolean(a == b); });
    case ScalarOp::less: return each([](V a, V b) HWY_ATTR { return boolean(a < b); });
    case ScalarOp::select:
      return each([](Ints test, V a, V b)
                      HWY_ATTR { return hn::IfThenElse(hn::RebindMask(hn::DFromV<V>(), test == splat(0)), b, a); });
    default: return nullptr;
  }
}

/// exp(y log x) in f64, so that a result that f32 can hold, such as a whole square, is exact.
void power_of_row(const Results& results, const Operand* operands, int64_t row) {
  constexpr hn::ScalableTag<double> wide;
  constexpr hn::Rebind<float, hn::ScalableTag<double>> narrow;
  constexpr int64_t width = hn::MaxLanes(wide);
  auto* to = results.at<float>(row, 0);
  const int64_t count = results.columns;
  for (int64_t i = 0; i < count; i += width) {
    const float* bases = operands[0].at<float>(row, i);
    const float* exponents = operands[1].at<float>(row, i);
    const auto x = hn::PromoteTo(wide, hn::LoadU(narrow, bases));
    const auto logarithm = hn::PromoteTo(wide, hn::LoadU(narrow, exponents)) * hn::Log(wide, x);
    const auto is_usual = hn::And(hn::And(x > hn::Zero(wide), hn::IsFinite(x)), hn::Abs(logarithm) < hn::Set(wide, 87));
    hn::StoreU(hn::DemoteTo(narrow, hn::Exp(wide, hn::IfThenElseZero(is_usual, logarithm))), narrow, to + i);
    if (hn::AllTrue(wide, is_usual)) continue;
    std::array<double, width> usual{};
    hn::StoreU(hn::IfThenElseZero(is_usual, x), wide, usual.data());
    for (int64_t lane = 0; lane < std::min(width, count - i); ++lane) {
      if (usual[lane] == 0) to[i + lane] = std::pow(bases[lane], exponents[lane]);
    }
  }
}

void power(const Results& results, const Operand* operands) {
  for (int64_t row = 0; row < results.rows; ++row) power_of_row(results, operands, row);
}

Compute float_compute(ScalarOp op) {
  switch (op) {
    case ScalarOp::floor: return each([](Floats x) HWY_ATTR { return hn::Floor(x); });
    case ScalarOp::ceil: return each([](Floats x) HWY_ATTR { return hn::Ceil(x); });
    case ScalarOp::round: return each([](Floats x) HWY_ATTR { return hn::Round(x); });
    case ScalarOp::sqrt: return each([](Floats x) HWY_ATTR { return hn::Sqrt(x); });
    case ScalarOp::exp: return each([](Floats x) HWY_ATTR { return exp(x); });
    case ScalarOp::log: return each([](Floats x) HWY_ATTR { return log(x); });
    case ScalarOp::sigmoid: return each([](Floats x) HWY_ATTR { return sigmoid(x); });
    case ScalarOp::tanh: return each([](Floats x) HWY_ATTR { return tanh(x); });
    case ScalarOp::erf: return each([](Floats x) HWY_ATTR { return erf(x); });
    case ScalarOp::gelu: return each([](Floats x) HWY_ATTR { return gelu(x); });
    case ScalarOp::gelu_tanh: return each([](Floats x) HWY_ATTR { return gelu_tanh(x); });
    case ScalarOp::sin: return each([](Floats x) HWY_ATTR { return shifted_sin<0>(x); });
    case ScalarOp::cos: return each([](Floats x) HWY_ATTR { return shifted_sin<1>(x); });
    case ScalarOp::pow: return power;
    case ScalarOp::div: return each([](Floats a, Floats b) HWY_ATTR { return a / b; });
    case ScalarOp::less_equal: return each([](Floats a, Floats b) HWY_ATTR { return boolean(a <= b); });
    case ScalarOp::fma: return each([](Floats a, Floats b, Floats c) HWY_ATTR { return hn::MulAdd(a, b, c); });
    default: return any_compute<Floats>(op);
  }
}

Compute integer_compute(ScalarOp op) {
  switch (op) {
    case ScalarOp::bit_not: return each([](Ints x) HWY_ATTR { return hn::Not(x); });
    case ScalarOp::bit_and: return each([](Ints a, Ints b) HWY_ATTR { return hn::And(a, b); });
    case ScalarOp::bit_or: return each([](Ints a, Ints b) HWY_ATTR { return hn::Or(a, b); });
    case ScalarOp::bit_xor: return each([](Ints a, Ints b) HWY_ATTR { return hn::Xor(a, b); });
    case ScalarOp::less_equal: return each([](Ints a, Ints b) HWY_ATTR { return boolean(hn::Not(b < a)); });
    default: return any_compute<Ints>(op);
  }
}

template <class T>
Compute widening() {
  return each([](Vector<T> x) HWY_ATTR { return hn::PromoteTo(ints, x); });
}

/// Keeps the low bits.
template <class T>
Compute narrowing() {
  return each([](Ints x) HWY_ATTR { return hn::DemoteTo(Tag<T>(), x & splat(int32_t{hwy::LimitsMax<T>()})); });
}

// Highway's f16 conversions are right only where the processor has them.
#if HWY_TARGET == HWY_SCALAR || HWY_TARGET == HWY_EMU128
Compute f16_widening() { return strip::scalar_conversion(DType::f16, DType::f32); }
Compute f16_narrowing() { return strip::scalar_conversion(DType::f32, DType::f16); }
#else
Compute f16_widening() {
  return each([](Vector<hwy::float16_t> x) HWY_ATTR { return hn::PromoteTo(floats, x); });
}
Compute f16_narrowing() {
  return each([](Floats x) HWY_ATTR { return hn::DemoteTo(Tag<hwy::float16_t>(), x); });
}
#endif

HWY_INLINE Vector<std::uint16_t> rounded_to_bf16(Floats x) {
  const Ints bits = hn::BitCast(ints, x);
  const Ints rounded = bits + splat(0x7FFF) + (hn::ShiftRight<16>(bits) & splat(1));
  const Ints kept = hn::IfThenElse(hn::RebindMask(ints, hn::IsNaN(x)), bits | splat(0x400000), rounded);
  return hn::DemoteTo(Tag<std::uint16_t>(), hn::ShiftRight<16>(kept) & splat(0xFFFF));
}

template <class T>
Compute saturating() {
  return each([](Floats x) HWY_ATTR {
    return saturated(x, splat(float{hwy::LimitsMin<T>()}), splat(float{hwy::LimitsMax<T>()}));
  });
}

using Mask = hn::Mask<hn::ScalableTag<float>>;
HWY_INLINE Mask equal_or_nan(Floats a, Floats b) { return hn::Or(a == b, hn::IsNaN(a)); }
HWY_INLINE Floats choose(Mask test, Floats a, Floats b) { return hn::IfThenElse(test, a, b); }

template <std::size_t>
using FloatsFor = Floats;

template <class F, std::size_t... N>
strip::FusedCompute fused_from(std::index_sequence<N...>) {
  return {F{}(strip::Formula{.operand = N}...), loop<F, FloatsFor<N>...>};
}

/// `F` is called once on formulas, to tell its steps, and from then on on vectors.
template <std::size_t Arity, class F>
strip::FusedCompute fused(F) {
  static_assert(Arity <= strip::most_operands);
  return fused_from<F>(std::make_index_sequence<Arity>{});
}

}  // namespace

std::span<const strip::FusedCompute> fused_computes() {
  static const std::array all{
      fused<4>([](const auto& x, const auto& top, const auto& a, const auto& b)
                   HWY_ATTR { return choose(equal_or_nan(x, top), a, b); }),  // ArgMax
      fused<5>([](const auto& x, const auto& mean, const auto& a, const auto& b, const auto& c)
                   HWY_ATTR { return (x - mean) * a * b + c; }),
      fused<3>([](const auto& x, const auto& zero, const auto& slope)
                   HWY_ATTR { return choose(x < zero, x * slope, x); }),
      fused<4>([](const auto& x, const auto& a, const auto& b, const auto& least)
                   HWY_ATTR { return maximum(x * a + b, least); }),
      fused<4>([](const auto& x, const auto& a, const auto& y, const auto& b) HWY_ATTR { return x * a + y * b; }),
      fused<2>([](const auto& x, const auto& mean) HWY_ATTR { return (x - mean) * (x - mean); }),
      fused<3>([](const auto& x, const auto& mean, const auto& a) HWY_ATTR { return (x - mean) * a; }),
      fused<3>([](const auto& x, const auto& a, const auto& b) HWY_ATTR { return x * a + b; }),
      fused<3>([](const auto& x, const auto& a, const auto& b) HWY_ATTR { return x * a * b; }),
  };
  return all;
}

Compute compute_for(ScalarOp op, DType lane) {
  Compute compute = nullptr;
  if (lane == DType::f32) compute = float_compute(op);
  if (lane == DType::i32) compute = integer_compute(op);
  return compute != nullptr ? compute : strip::scalar_compute_for(op, lane);
}

Compute conversion(DType from, DType to) {
  switch (from) {
    case DType::boolean:
      return each([](Vector<std::uint8_t> x) HWY_ATTR { return hn::Min(hn::PromoteTo(ints, x), splat(1)); });
    case DType::u8: return widening<std::uint8_t>();
    case DType::i8: return widening<std::int8_t>();
    case DType::u16: return widening<std::uint16_t>();
    case DType::i16: return widening<std::int16_t>();
    case DType::f16: return f16_widening();
    case DType::bf16:
      return each([](Vector<std::uint16_t> x) HWY_ATTR { return hn::ShiftLeft<16>(hn::PromoteTo(ints, x)); });
    default: break;
  }
  if (to == DType::f16) return f16_narrowing();
  if (to == DType::bf16) return each([](Floats x) HWY_ATTR { return rounded_to_bf16(x); });
  if (size_of(to) <= 2) return size_of(to) == 1 ? narrowing<std::uint8_t>() : narrowing<std::uint16_t>();
  if (from == DType::i32 && to == DType::f32) return each([](Ints x) HWY_ATTR { return hn::ConvertTo(floats, x); });
  if (from == DType::f32 && to == DType::i32) {
    return each([](Floats x) HWY_ATTR { return hn::ConvertTo(ints, hn::IfThenZeroElse(hn::IsNaN(x), x)); });
  }
  return strip::scalar_conversion(from, to);
}

Compute saturation(DType to) {
  if (is_byte(to)) return to == DType::u8 ? saturating<std::uint8_t>() : saturating<std::int8_t>();
  return to == DType::u16 ? saturating<std::uint16_t>() : saturating<std::int16_t>();
}

}  // namespace anybatch::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace anybatch {

HWY_EXPORT(compute_for);
HWY_EXPORT(conversion);
HWY_EXPORT(fused_computes);
HWY_EXPORT(saturation);

namespace strip {

Compute compute_for(ScalarOp op, DType lane) { return HWY_DYNAMIC_DISPATCH(compute_for)(op, lane); }
Compute conversion(DType from, DType to) { return HWY_DYNAMIC_DISPATCH(conversion)(from, to); }
std::span<const FusedCompute> fused_computes() { return HWY_DYNAMIC_DISPATCH(fused_computes)(); }
Compute saturation(DType to) { return HWY_DYNAMIC_DISPATCH(saturation)(to); }

}  // namespace strip
}  // namespace anybatch
#endif
