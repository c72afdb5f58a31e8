#pragma once

#include <optional>
#include <vector>

#include "graph/graph.hpp"

// The graph builder. Every function folds constants: constant operands give a constant, so the same code both builds a
// graph and, given only constants, evaluates one. Axes are never negative. Misuse throws a bad_model Error.
namespace anybatch {

/// Applies an operator. The result is a constant if its operands are, or if it is empty. A view of a view becomes one.
/// An object rather than a function, so that argument-dependent lookup never finds std::apply.
inline constexpr struct Apply {
  Value operator()(Op op, std::vector<Value> operands) const;
} apply;

Value input(Type type, bool shared = false);
Value constant(Tensor tensor);
/// Rank 0.
Value scalar(DType dtype, double value);
Value scalar(const Literal& value);
Value full(DType dtype, const Sizes& shape, double value);
/// An op::Table, or the constant that it comes to if no size in it is free.
Value table(Type type, Sizes arguments, std::function<Tensor(const Shape&)> fill);
/// A number of rank 0.
Value size_as(DType dtype, Size size);
/// An i64 vector.
Value integers(const Sizes& values);
/// The i64 vector 0, 1, ..., count - 1.
Value iota(Size count);

// Elementwise, with NumPy's broadcasting. A plain number takes the type of the other operand.
Sizes broadcast_shape(const Sizes& a, const Sizes& b);
Value map(ScalarOp function, std::vector<Value> operands);
Value cast(const Value& x, DType dtype);
Value saturate(const Value& x, DType dtype);

Value operator-(const Value& x);
Value operator+(const Value& a, const Value& b);
Value operator-(const Value& a, const Value& b);
Value operator*(const Value& a, const Value& b);
Value operator/(const Value& a, const Value& b);
inline Value operator+(const Value& a, double b) { return a + scalar(a.dtype(), b); }
inline Value operator-(const Value& a, double b) { return a - scalar(a.dtype(), b); }
inline Value operator*(const Value& a, double b) { return a * scalar(a.dtype(), b); }
inline Value operator/(const Value& a, double b) { return a / scalar(a.dtype(), b); }
inline Value operator+(const Value& a, Size b) { return a + size_as(a.dtype(), b); }
inline Value operator-(const Value& a, Size b) { return a - size_as(a.dtype(), b); }
inline Value operator*(const Value& a, Size b) { return a * size_as(a.dtype(), b); }
inline Value operator-(double a, const Value& b) { return scalar(b.dtype(), a) - b; }
inline Value operator/(double a, const Value& b) { return scalar(b.dtype(), a) / b; }
inline Value min(const Value& a, const Value& b) { return map(ScalarOp::min, {a, b}); }
inline Value max(const Value& a, const Value& b) { return map(ScalarOp::max, {a, b}); }
inline Value min(const Value& a, double b) { return min(a, scalar(a.dtype(), b)); }
inline Value max(const Value& a, double b) { return max(a, scalar(a.dtype(), b)); }
inline Value equal(const Value& a, const Value& b) { return map(ScalarOp::equal, {a, b}); }
inline Value less(const Value& a, const Value& b) { return map(ScalarOp::less, {a, b}); }
inline Value less_equal(const Value& a, const Value& b) { return map(ScalarOp::less_equal, {a, b}); }
inline Value where(const Value& test, const Value& a, const Value& b) { return map(ScalarOp::select, {test, a, b}); }
inline Value abs(const Value& x) { return map(ScalarOp::abs, {x}); }
inline Value exp(const Value& x) { return map(ScalarOp::exp, {x}); }
inline Value log(const Value& x) { return map(ScalarOp::log, {x}); }
inline Value sqrt(const Value& x) { return map(ScalarOp::sqrt, {x}); }

// Moving data.
Value reshape(const Value& x, const Sizes& shape);
/// Axis i of the result is axis order[i] of x.
Value permute(const Value& x, const Axes& order);
/// The elements first, first + step, ... along `axis`, `count` in all. `step` may be negative.
Value slice(const Value& x, int axis, Size first, Size count, Size step = 1);
Value broadcast_to(const Value& x, const Sizes& shape);
/// A negative amount crops.
Value pad(const Value& x, const Sizes& before, const Sizes& after, const Literal& fill);
Value concat(const std::vector<Value>& parts, int axis);

/// One axis of a sliding window.
struct Window {
  int64_t size = 1;
  int64_t stride = 1;
  int64_t dilation = 1;
};
/// Slides along the axes from `first_axis` on, one for each of `windows`. Those axes then count the positions at
/// which the window fits, and the window's own axes are added at the end. Pooling is pad, this, and a reduction.
Value sliding_windows(const Value& x, int first_axis, const std::vector<Window>& windows);

/// Any integers as i64 in [0, size): negative ones count from the end, and one out of range fails the run.
Value wrap_indices(const Value& indices, Size size);
/// `indices` are i64 and known to be in range: pass a model's own through wrap_indices first.
Value gather(const Value& data, const Value& indices, int axis);

// Reductions and products. f16 and bf16 accumulate in f32.
/// Reduced axes keep size 1.
Value reduce(ReduceOp function, const Value& x, Axes axes);
Value mean(const Value& x, const Axes& axes);
/// NumPy's matmul, for every numeric type. u8 or i8 operands give an exact i32.
Value matmul(const Value& a, const Value& b);
/// op::Conv for every float type and for weights that are not constant. u8 or i8 operands give an exact i32.
Value conv(const Value& image, const Value& weights, const op::Conv& geometry);
/// The product of [..., k] and one constant matrix [k, n] as an op::Conv with a 1x1 filter.
Value pointwise_conv(const Value& rows, const Value& matrix);

/// The number that fills a constant, if it is not empty and all its elements are equal.
std::optional<Literal> uniform_value(const Value& x);

}  // namespace anybatch
