// Reductions of strips.
#include <array>
#include <span>

#include "interpreter/strip/ops.hpp"
#include "interpreter/strip/targets.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "interpreter/strip/vector_folds.cpp"
#include <hwy/foreach_target.h>

#include "interpreter/strip/vector_math-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace anybatch::HWY_NAMESPACE {
namespace {

using std::int32_t;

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
    // Highway's portable code starts from the finite extremes, and would give those for lanes that are all infinite.
    if (std::isinf(hn::GetLane(v)) && hn::AllTrue(floats, v == splat(hn::GetLane(v)))) return hn::GetLane(v);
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

strip::Fold fold_for(ReduceOp op, DType lane, strip::TotalPer per) {
  if (size_of(lane) == 8 || op == ReduceOp::product) return strip::scalar_fold_for(op, lane, per);
  if (lane != DType::f32) {
    if (op == ReduceOp::sum) return fold_of<ReduceOp::sum, int32_t>(per);
    return op == ReduceOp::min ? fold_of<ReduceOp::min, int32_t>(per) : fold_of<ReduceOp::max, int32_t>(per);
  }
  if (op == ReduceOp::sum) return per == strip::TotalPer::row ? sum_each_row : sum_each_column;
  return op == ReduceOp::min ? fold_of<ReduceOp::min, float>(per) : fold_of<ReduceOp::max, float>(per);
}

}  // namespace anybatch::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace anybatch {

HWY_EXPORT(fold_for);
HWY_EXPORT(multiply_row);

strip::Fold strip::fold_for(ReduceOp op, DType lane, TotalPer per) {
  return HWY_DYNAMIC_DISPATCH(fold_for)(op, lane, per);
}

void strip::multiply_row(const float* row, const float* weights, int64_t length, int64_t count, float* results) {
  HWY_DYNAMIC_DISPATCH(multiply_row)(row, weights, length, count, results);
}

}  // namespace anybatch
#endif
