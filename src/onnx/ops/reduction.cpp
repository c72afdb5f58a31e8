#include <algorithm>

#include "onnx/ops/common.hpp"

namespace anybatch::onnx {
namespace {

/// Without the reduced axes, unless the node keeps them.
Value drop_reduced(const NodeContext& node, const Value& reduced, const Axes& axes) {
  if (node.flag("keepdims", true)) return reduced;
  Axes kept = axis_range(0, reduced.rank());
  std::erase_if(kept, [&](int axis) { return std::ranges::count(axes, axis) > 0; });
  return reshape(reduced, select_axes(reduced.shape(), kept));
}

template <Value (*reduction)(const Value&, const Axes&)>
Value lower_reduce(const NodeContext& node) {
  const Value& x = node.input(0);
  Axes axes = checked_axes(node.integers_or_input("axes", 1), x.rank());
  if (axes.empty() && !node.flag("noop_with_empty_axes")) axes = axis_range(0, x.rank());
  std::ranges::sort(axes);
  return cast(drop_reduced(node, reduction(x, axes), axes), x.dtype());
}

template <ReduceOp function>
Value plain(const Value& x, const Axes& axes) {
  return reduce(function, x.dtype() == DType::boolean ? cast(x, DType::u8) : x, axes);
}

Value as_real(const Value& x) { return is_float(x.dtype()) ? x : cast(x, DType::f64); }
Value sum_of_squares(const Value& x, const Axes& axes) { return sum(x * x, axes); }
Value norm_1(const Value& x, const Axes& axes) { return sum(abs(x), axes); }
Value norm_2(const Value& x, const Axes& axes) { return sqrt(sum_of_squares(as_real(x), axes)); }
Value log_sum(const Value& x, const Axes& axes) { return log(sum(as_real(x), axes)); }

/// The shift to subtract from exponents so that exp cannot overflow.
Value finite_or_zero(const Value& top) { return where(less(abs(top), like(top, infinity)), top, like(top, 0)); }

Value log_sum_exp(const Value& x, const Axes& axes) {
  const Value shift = finite_or_zero(reduce(ReduceOp::max, as_real(x), axes));
  return log(sum(exp(as_real(x) - shift), axes)) + shift;
}

template <ReduceOp extreme>
Value lower_arg(const NodeContext& node) {
  const int axis = node.axis(node.input(0).rank(), 0);
  return drop_reduced(node, position_of(extreme, node.input(0), axis, node.flag("select_last_index")), {axis});
}

template <ReduceOp function>
Value lower_cumulative(const NodeContext& node) {
  const int last = node.input(0).rank() - 1;
  const int axis = checked_axis(node.known_integer(1), last + 1);
  if (node.input(0).size() == 0) return node.input(0);
  Value x = move_axis(node.input(0), axis, last);
  if (node.flag("reverse")) x = reversed(x, last);
  if (node.flag("exclusive")) x = pad_axis(x, last, 1, -1, function == ReduceOp::sum ? 0 : 1);
  x = reshape(apply(op::Scan{function}, {reshape(x, {size_between(x, 0, last), x.dim(last)})}), x.shape());
  return move_axis(node.flag("reverse") ? reversed(x, last) : x, last, axis);
}

/// A Hillis-Steele scan: each round doubles the length of the prefix that an element covers.
Value lower_log_cum_sum_exp(const NodeContext& node) {
  Value x = node.input(0);
  const int axis = node.axis(x.rank(), 0);
  for (int64_t run = 1; run < x.dim(axis); run *= 2) {
    const Value earlier = pad_axis(x, axis, run, -run, -infinity);
    const Value shift = finite_or_zero(max(x, earlier));
    x = log(exp(x - shift) + exp(earlier - shift)) + shift;
  }
  return x;
}

}  // namespace

Operators reduction_operators() {
  using enum ReduceOp;
  constexpr std::string_view reducing = "axes keepdims noop_with_empty_axes";
  constexpr Trait in_f32 = Trait::in_f32;
  return {
      {"ArgMax", lower_arg<max>, "axis keepdims select_last_index", Trait::chooses},
      {"ArgMin", lower_arg<min>, "axis keepdims select_last_index", Trait::chooses},
      {"CumProd", lower_cumulative<product>, "exclusive reverse", in_f32, {1}},
      {"CumSum", lower_cumulative<sum>, "exclusive reverse", in_f32, {1}},
      {"LogCumSumExp", lower_log_cum_sum_exp, "axis", in_f32},
      {"ReduceL1", lower_reduce<norm_1>, reducing, in_f32, {1}},
      {"ReduceL2", lower_reduce<norm_2>, reducing, in_f32, {1}},
      {"ReduceLogSum", lower_reduce<log_sum>, reducing, in_f32, {1}},
      {"ReduceLogSumExp", lower_reduce<log_sum_exp>, reducing, in_f32, {1}},
      {"ReduceMax", lower_reduce<plain<max>>, reducing, Trait::none, {1}},
      {"ReduceMean", lower_reduce<mean>, reducing, in_f32, {1}},
      {"ReduceMin", lower_reduce<plain<min>>, reducing, Trait::none, {1}},
      {"ReduceProd", lower_reduce<plain<product>>, reducing, in_f32, {1}},
      {"ReduceSum", lower_reduce<plain<sum>>, reducing, in_f32, {1}},
      {"ReduceSumSquare", lower_reduce<sum_of_squares>, reducing, in_f32, {1}},
  };
}

}  // namespace anybatch::onnx
