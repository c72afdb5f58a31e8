#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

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
using strip::Pitches;

static_assert(strip::unit % lanes == 0);

template <class V>
HWY_INLINE V load(const Operand& operand, int64_t i) {
  return hn::LoadU(hn::DFromV<V>(), operand.at<hn::TFromV<V>>(i));
}

template <class F, class Result, class... Arguments, std::size_t... N>
HWY_INLINE void apply(Result (F::*)(Arguments...) const, std::index_sequence<N...>, void* result,
                      const Operand* operands, int64_t count) {
  const std::array<Operand, sizeof...(N)> in{operands[N]...};  // A local copy, so that stores cannot alias it.
  for (int64_t i = 0; i < count; i += lanes) {
    const Result y = F{}(load<Arguments>(in[N], i)...);
    hn::StoreU(y, hn::DFromV<Result>(), static_cast<hn::TFromV<Result>*>(result) + i);
  }
}

template <class F, std::size_t Arity>
void loop(void* result, const Operand* operands, int64_t count) {
  apply(&F::operator(), std::make_index_sequence<Arity>{}, result, operands, count);
}

template <class F, class Result, class... Arguments>
Compute loop_over(Result (F::*)(Arguments...) const) {
  return loop<F, sizeof...(Arguments)>;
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
void power(void* result, const Operand* operands, int64_t count) {
  constexpr hn::ScalableTag<double> wide;
  constexpr hn::Rebind<float, hn::ScalableTag<double>> narrow;
  constexpr int64_t width = hn::MaxLanes(wide);
  auto* to = static_cast<float*>(result);
  for (int64_t i = 0; i < count; i += width) {
    const float* bases = operands[0].at<float>(i);
    const float* exponents = operands[1].at<float>(i);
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
void widen_f16(void* result, const Operand* operands, int64_t count) {
  std::transform(operands->at<Float16>(0), operands->at<Float16>(0) + count, static_cast<float*>(result),
                 [](Float16 x) { return to_float(x); });
}
void narrow_f16(void* result, const Operand* operands, int64_t count) {
  std::transform(operands->at<float>(0), operands->at<float>(0) + count, static_cast<Float16*>(result), to_f16);
}
#else
void widen_f16(void* result, const Operand* operands, int64_t count) {
  each([](Vector<hwy::float16_t> x) HWY_ATTR { return hn::PromoteTo(floats, x); })(result, operands, count);
}
void narrow_f16(void* result, const Operand* operands, int64_t count) {
  each([](Floats x) HWY_ATTR { return hn::DemoteTo(Tag<hwy::float16_t>(), x); })(result, operands, count);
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

template <ReduceOp Op, class V>
HWY_INLINE V combined(V a, V b) {
  if constexpr (Op == ReduceOp::sum) return a + b;
  if constexpr (Op == ReduceOp::min) return minimum(a, b);
  return maximum(a, b);
}

template <ReduceOp Op, class T>
HWY_INLINE T combined_lanes(Vector<T> v) {
  if constexpr (Op == ReduceOp::sum) return hn::GetLane(hn::SumOfLanes(Tag<T>(), v));
  if constexpr (std::is_same_v<T, float>) {
    if (!hn::AllFalse(floats, hn::IsNaN(v))) return std::numeric_limits<float>::quiet_NaN();
  }
  return hn::GetLane(Op == ReduceOp::min ? hn::MinOfLanes(Tag<T>(), v) : hn::MaxOfLanes(Tag<T>(), v));
}

template <ReduceOp Op, class T>
void fold_each_row(void* totals, const void* strip, int64_t rows, int64_t columns) {
  const Tag<T> tag;
  const T* x = static_cast<const T*>(strip);
  for (T& total : std::span(static_cast<T*>(totals), rows)) {
    Vector<T> partial = hn::Set(tag, Op == ReduceOp::sum ? T{} : total);
    int64_t c = 0;
    for (; c + 2 * lanes <= columns; c += 2 * lanes) {
      partial = combined<Op>(partial, combined<Op>(hn::LoadU(tag, x + c), hn::LoadU(tag, x + c + lanes)));
    }
    for (; c < columns; c += lanes) {
      partial = hn::IfThenElse(hn::FirstN(tag, columns - c), combined<Op>(partial, hn::LoadU(tag, x + c)), partial);
    }
    if constexpr (Op == ReduceOp::sum) {
      total = hn::GetLane(hn::Set(tag, total) + hn::Set(tag, combined_lanes<Op, T>(partial)));
    } else {
      total = combined_lanes<Op, T>(partial);
    }
    x += columns;
  }
}

template <ReduceOp Op, class T>
void fold_each_column(void* totals, const void* strip, int64_t rows, int64_t columns) {
  const Tag<T> tag;
  for (int64_t c = 0; c < columns; c += lanes) {
    const T* x = static_cast<const T*>(strip) + c;
    T* total = static_cast<T*>(totals) + c;
    Vector<T> partial = hn::LoadU(tag, x);
    for (int64_t r = 1; r < rows; ++r) partial = combined<Op>(partial, hn::LoadU(tag, x + r * columns));
    hn::StoreU(combined<Op>(hn::LoadU(tag, total), partial), tag, total);
  }
}

template <ReduceOp Op, class T>
strip::Fold fold_of(strip::TotalPer per) {
  return per == strip::TotalPer::row ? fold_each_row<Op, T> : fold_each_column<Op, T>;
}

/// The sum of `term(first)`, `term(first + Step)` and so on below `Count`, as the tree of `terms_in_a_tree` has it.
template <int Count, int Step = 1, class Term>
HWY_INLINE Floats tree(const Term& term, int first = 0) {
  if constexpr (Step >= Count) {
    return term(first);
  } else {
    return tree<Count, 2 * Step>(term, first) + tree<Count, 2 * Step>(term, first + Step);
  }
}

/// The rest of that tree, across the lanes of a vector.
template <class D>
HWY_INLINE float tree_of_lanes(D /*tag*/, hn::Vec<D> v) {
  if constexpr (hn::MaxLanes(D()) == 1) {
    return hn::GetLane(v);
  } else {
#if HWY_TARGET != HWY_SCALAR
    constexpr hn::Half<D> half;
    return tree_of_lanes(half, hn::LowerHalf(half, v) + hn::UpperHalf(half, v));
#endif
  }
}

void sum_each_row(void* totals, const void* strip, int64_t rows, int64_t columns) {
  constexpr int vectors = strip::terms_in_a_tree / lanes;
  const auto* x = static_cast<const float*>(strip);
  for (double& total : std::span(static_cast<double*>(totals), rows)) {
    double sum = total;
    int64_t c = 0;
    const auto whole = [&](int64_t i) HWY_ATTR { return hn::LoadU(floats, x + c + i * lanes); };
    const auto cut = [&](int64_t i) HWY_ATTR {
      const int64_t left = columns - c - i * lanes;
      return left > 0 ? hn::IfThenElseZero(hn::FirstN(floats, left), whole(i)) : hn::Zero(floats);
    };
    for (; c + strip::terms_in_a_tree <= columns; c += strip::terms_in_a_tree) {
      sum += tree_of_lanes(floats, tree<vectors>(whole));
    }
    total = c < columns ? sum + tree_of_lanes(floats, tree<vectors>(cut)) : sum;
    x += columns;
  }
}

void sum_each_column(void* totals, const void* strip, int64_t rows, int64_t columns) {
  constexpr int terms = strip::terms_in_a_tree;
  constexpr int few = 4;  // As in a small window. Their tree is the large one without its zeros.
  for (int64_t r = 0; r < rows; r += terms) {
    const int64_t left = rows - r;
    for (int64_t c = 0; c < columns; c += lanes) {
      const float* x = static_cast<const float*>(strip) + r * columns + c;
      const auto whole = [&](int64_t i) HWY_ATTR { return hn::LoadU(floats, x + i * columns); };
      const auto cut = [&](int64_t i) HWY_ATTR { return i < left ? whole(i) : hn::Zero(floats); };
      std::array<float, lanes> sums{};
      hn::StoreU(left >= terms ? tree<terms>(whole)
                 : left > few  ? tree<terms>(cut)
                               : tree<few>(cut),
                 floats, sums.data());
      double* total = static_cast<double*>(totals) + c;
      for (int lane = 0; lane < lanes; ++lane) total[lane] += sums[lane];
    }
  }
}

/// Rows that are dense in `to`, and dense or all one element in `from`. A row's last vector overlaps the one before.
template <class D, class T>
HWY_INLINE void move_rows(D tag, T* to, int64_t to_pitch, const T* from, Pitches in, int64_t rows, int64_t columns) {
  constexpr int64_t width = hn::MaxLanes(D());
  for (int64_t r = 0; r < rows; ++r, to += to_pitch, from += in.row) {
    if (in.column == 0) {
      const auto v = hn::Set(tag, *from);
      for (int64_t c = 0; c < columns; c += width) hn::StoreU(v, tag, to + std::min(c, columns - width));
    } else {
      for (int64_t c = 0; c < columns - width; c += width) hn::StoreU(hn::LoadU(tag, from + c), tag, to + c);
      hn::StoreU(hn::LoadU(tag, from + columns - width), tag, to + columns - width);
    }
  }
}

/// Transposes a tile of 4 x 4 words.
HWY_INLINE void transpose_square(std::uint32_t* to, int64_t to_pitch, const std::uint32_t* from, int64_t from_pitch) {
#if HWY_TARGET == HWY_SCALAR
  for (int i = 0; i < 16; ++i) std::memcpy(to + i / 4 * to_pitch + i % 4, from + i % 4 * from_pitch + i / 4, 4);
#else
  constexpr hn::Full128<std::uint32_t> four;
  std::array<hn::Vec<decltype(four)>, 4> v{};
  for (int i = 0; i < 4; ++i) v[i] = hn::LoadU(four, from + i * from_pitch);
  for (int round = 0; round < 2; ++round) {
    v = {hn::InterleaveLower(four, v[0], v[2]), hn::InterleaveUpper(four, v[0], v[2]),
         hn::InterleaveLower(four, v[1], v[3]), hn::InterleaveUpper(four, v[1], v[3])};
  }
  for (int i = 0; i < 4; ++i) hn::StoreU(v[i], four, to + i * to_pitch);
#endif
}

/// Rows that are dense in `to`, and columns that are dense in `from`. The last squares overlap those before.
void transpose(std::uint32_t* to, int64_t row_pitch, const std::uint32_t* from, int64_t column_pitch, int64_t rows,
               int64_t columns) {
  for (int64_t next_row = 0; next_row < rows; next_row += 4) {
    const int64_t r = std::min(next_row, rows - 4);
    for (int64_t next_column = 0; next_column < columns; next_column += 4) {
      const int64_t c = std::min(next_column, columns - 4);
      transpose_square(to + r * row_pitch + c, row_pitch, from + c * column_pitch + r, column_pitch);
    }
  }
}

template <class T>
void move(void* target, Pitches out, const void* source, Pitches in, int64_t rows, int64_t columns) {
  T* to = static_cast<T*>(target);
  const T* from = static_cast<const T*>(source);
  if (out.row == out.column * columns && in.row == in.column * columns) columns *= std::exchange(rows, 1);
  if (out.column == 1 && (in.column == 0 || in.column == 1)) {
    constexpr hn::ScalableTag<T> wide;
    constexpr hn::CappedTag<T, 16 / sizeof(T)> narrow;
    if (std::cmp_greater_equal(columns, hn::Lanes(wide))) return move_rows(wide, to, out.row, from, in, rows, columns);
    if (std::cmp_greater_equal(columns, hn::Lanes(narrow))) {
      return move_rows(narrow, to, out.row, from, in, rows, columns);
    }
  }
  if constexpr (sizeof(T) == 4) {
    if (std::min(rows, columns) >= 4) {
      if (out.column == 1 && in.row == 1) return transpose(to, out.row, from, in.column, rows, columns);
      if (out.row == 1 && in.column == 1) return transpose(to, out.column, from, in.row, columns, rows);
    }
  }
  if (rows > columns && columns < strip::unit) {
    std::swap(rows, columns);
    std::swap(out.row, out.column);
    std::swap(in.row, in.column);
  }
  for (int64_t r = 0; r < rows; ++r, to += out.row, from += in.row) {
#pragma GCC unroll 4
    for (int64_t c = 0; c < columns; ++c) std::memcpy(to + c * out.column, from + c * in.column, sizeof(T));
  }
}

template <class V>
HWY_INLINE V greater(V a, V b) {
  const V y = hn::Max(a, b);
  if constexpr (std::is_same_v<hn::TFromV<V>, float>) {
    // All bits set make a NaN.
    return hn::Or(y, hn::VecFromMask(hn::DFromV<V>(), hn::Or(hn::IsNaN(a), hn::IsNaN(b))));
  }
  return y;
}

/// Uses the widest vectors that a row fills. The last overlaps the one before, which is harmless for a maximum.
template <class T, std::size_t Width = hn::MaxLanes(hn::ScalableTag<T>())>
void keep_greater(void* target, Pitches out, const void* source, Pitches in, int64_t rows, int64_t columns) {
  constexpr int64_t width = Width;
  if constexpr (width > 1) {
    if (columns < width) return keep_greater<T, (Width + 3) / 4>(target, out, source, in, rows, columns);
  }
  constexpr hn::CappedTag<T, Width> tag;
  for (int64_t r = 0; r < rows; ++r) {
    T* to = static_cast<T*>(target) + r * out.row;
    const T* from = static_cast<const T*>(source) + r * in.row;
    const auto last = greater(hn::LoadU(tag, to + columns - width), hn::LoadU(tag, from + columns - width));
    for (int64_t c = 0; c < columns - width; c += width) {
      hn::StoreU(greater(hn::LoadU(tag, to + c), hn::LoadU(tag, from + c)), tag, to + c);
    }
    hn::StoreU(last, tag, to + columns - width);
  }
}

}  // namespace

void multiply_row(const float* row, const float* weights, int64_t length, int64_t count, float* results) {
  constexpr int vectors = strip::unit / lanes;
  for (int64_t i = 0; i < count; ++i, weights += length) {
    std::array<Floats, vectors> sums{};
    sums.fill(hn::Zero(floats));
    int64_t k = 0;
    for (; k + strip::unit <= length; k += strip::unit) {
      for (int v = 0; v < vectors; ++v)
        sums[v] += hn::LoadU(floats, row + k + v * lanes) * hn::LoadU(floats, weights + k + v * lanes);
    }
    float total = tree_of_lanes(floats, tree<vectors>([&](int v) HWY_ATTR { return sums[v]; }));
    for (; k < length; ++k) total += row[k] * weights[k];
    results[i] = total;
  }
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
    case DType::f16: return widen_f16;
    case DType::bf16:
      return each([](Vector<std::uint16_t> x) HWY_ATTR { return hn::ShiftLeft<16>(hn::PromoteTo(ints, x)); });
    default: break;
  }
  if (to == DType::f16) return narrow_f16;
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

strip::Fold fold_for(ReduceOp op, DType lane, strip::TotalPer per) {
  if (size_of(lane) == 8 || op == ReduceOp::product) return strip::scalar_fold_for(op, lane, per);
  if (lane != DType::f32) {
    if (op == ReduceOp::sum) return fold_of<ReduceOp::sum, int32_t>(per);
    return op == ReduceOp::min ? fold_of<ReduceOp::min, int32_t>(per) : fold_of<ReduceOp::max, int32_t>(per);
  }
  if (op == ReduceOp::sum) return per == strip::TotalPer::row ? sum_each_row : sum_each_column;
  return op == ReduceOp::min ? fold_of<ReduceOp::min, float>(per) : fold_of<ReduceOp::max, float>(per);
}

strip::Move move_for(std::size_t element_size) {
  if (element_size <= 2) return element_size == 1 ? move<std::uint8_t> : move<std::uint16_t>;
  return element_size == 4 ? move<std::uint32_t> : move<std::uint64_t>;
}

strip::Move keep_greater_for(DType dtype) {
  if (is_byte(dtype)) return dtype == DType::u8 ? keep_greater<std::uint8_t> : keep_greater<std::int8_t>;
  return dtype == DType::f32 ? keep_greater<float> : nullptr;
}

}  // namespace anybatch::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace anybatch {

HWY_EXPORT(compute_for);
HWY_EXPORT(conversion);
HWY_EXPORT(saturation);
HWY_EXPORT(fold_for);
HWY_EXPORT(move_for);
HWY_EXPORT(keep_greater_for);
HWY_EXPORT(multiply_row);

namespace strip {

Compute compute_for(ScalarOp op, DType lane) { return HWY_DYNAMIC_DISPATCH(compute_for)(op, lane); }
Compute conversion(DType from, DType to) { return HWY_DYNAMIC_DISPATCH(conversion)(from, to); }
Compute saturation(DType to) { return HWY_DYNAMIC_DISPATCH(saturation)(to); }
Fold fold_for(ReduceOp op, DType lane, TotalPer per) { return HWY_DYNAMIC_DISPATCH(fold_for)(op, lane, per); }
Move move_for(std::size_t element_size) { return HWY_DYNAMIC_DISPATCH(move_for)(element_size); }
Move keep_greater_for(DType dtype) { return HWY_DYNAMIC_DISPATCH(keep_greater_for)(dtype); }
void multiply_row(const float* row, const float* weights, int64_t length, int64_t count, float* results) {
  HWY_DYNAMIC_DISPATCH(multiply_row)(row, weights, length, count, results);
}

}  // namespace strip
}  // namespace anybatch
#endif
