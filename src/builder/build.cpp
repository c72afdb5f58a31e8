#include "builder/build.hpp"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "base/error.hpp"
#include "builder/composites.hpp"
#include "builder/lazy_constants.hpp"
#include "builder/size_arithmetic.hpp"
#include "graph/affine.hpp"
#include "interpreter/evaluate.hpp"

namespace anybatch {
namespace {

Value fold(const Value& value) {
  if (Value lazy = folded_lazily(value)) return lazy;
  if (is_reshape(value)) return constant(value.operand(0).constant()->reshaped(value.shape()));
  if (is_composite(value.op())) return expanded(value.op(), value.operands());
  std::vector<Tensor> tensors;
  for (const Value& operand : value.operands()) {
    // Making a lazy operand again would cost no more than the result does, so it is not kept.
    tensors.push_back(*(operand.size() <= value.size() ? made(operand) : operand).constant());
  }
  return constant(evaluate(value.op(), tensors));
}

/// Whether an operator has a size that is free. Any that are pinned by now become plain numbers.
bool settle_sizes(Op& op) {
  bool has_free_size = false;
  for_each_size(op, [&](Size& size) {
    has_free_size |= size.is_free();
    if (!size.is_free()) size = size.number();
  });
  return has_free_size;
}

Value simplest_view(const Value& value) {
  const op::View& view = *value.as<op::View>();
  const Value& x = value.operand(0);
  if (is_reshape(value) && identical(value.shape(), x.shape())) return x;
  const auto* inner = x.as<op::View>();
  const auto joined = inner != nullptr ? through(*inner, {view.offset, view.strides}, view.shape) : std::nullopt;
  return joined ? apply(op::View{view.shape, joined->strides, joined->offset}, {x.operand(0)}) : value;
}

Value with_rank(const Value& x, int rank) {
  Sizes shape = x.shape();
  shape.insert(shape.begin(), rank - x.rank(), 1);
  return reshape(x, shape);
}

void require_axis(const Value& x, int axis) {
  if (axis >= 0 && axis < x.rank()) return;
  throw Error(ErrorKind::bad_model, fmt::format("a tensor of shape {} has no axis {}", to_string(x.shape()), axis));
}

/// The accumulator type for `dtype`.
DType summed_as(DType dtype) { return is_half(dtype) ? DType::f32 : dtype; }

/// A matrix product of any type, as a sum of elementwise products.
Value multiply_and_sum(const Value& a, const Value& b, DType dtype) {
  const int rank = a.rank();
  Sizes rows = a.shape();
  rows.push_back(1);
  Sizes columns = b.shape();
  columns.insert(columns.end() - 2, 1);
  const Value sums =
      reduce(ReduceOp::sum, reshape(cast(a, dtype), rows) * reshape(cast(b, dtype), columns), {rank - 1});
  Sizes shape = sums.shape();
  shape.erase(shape.end() - 2);
  return reshape(sums, shape);
}

Value multiply_matrices(const Value& a, const Value& b) {
  if (a.dim(-1) != b.dim(-2) || (a.dtype() != b.dtype() && !(is_byte(a.dtype()) && is_byte(b.dtype())))) {
    throw Error(ErrorKind::bad_model,
                fmt::format("cannot multiply the matrices {} and {}", to_string(a.type()), to_string(b.type())));
  }
  const Size depth = b.dim(-2);
  if (depth > 0 && summed_as(a.dtype()) == DType::f32) {
    return cast(apply(op::MatMul{}, {cast(a, DType::f32), cast(b, DType::f32)}), a.dtype());
  }
  if (b.dtype() == DType::i8 && b.constant() != nullptr && b.size() > 0 && b.size() == depth * b.dim(-1)) {
    return pointwise_conv(a, b);
  }
  return multiply_and_sum(a, b, is_byte(a.dtype()) ? DType::i32 : a.dtype());
}

/// A convolution of any operands, as im2col and one matrix product for each group.
Value multiply_windows(const Value& image, const Value& weights, const op::Conv& op) {
  const Sizes shape = convolved_shape(op, image.shape(), weights.shape());
  const Size pixels = shape[0] * shape[1] * shape[2];
  const Size taps = weights.dim(1) * weights.dim(2);
  const Size channels = weights.dim(3);
  const Value padded = pad(image, {0, op.pad_before[0], op.pad_before[1], 0}, {0, op.pad_after[0], op.pad_after[1], 0},
                           literal(image.dtype(), 0));
  const Value windows = sliding_windows(
      padded, 1, {{weights.dim(1), op.stride[0], op.dilation[0]}, {weights.dim(2), op.stride[1], op.dilation[1]}});
  const Value rows = permute(reshape(windows, {pixels, op.groups, channels, taps}), {1, 0, 3, 2});
  const Value filters = permute(reshape(weights, {op.groups, shape[3] / op.groups, taps * channels}), {0, 2, 1});
  return reshape(permute(matmul(reshape(rows, {op.groups, pixels, taps * channels}), filters), {1, 0, 2}), shape);
}

}  // namespace

Value Apply::operator()(Op op, std::vector<Value> operands) const {
  const bool has_free_size = settle_sizes(op);
  Value value(std::move(op), std::move(operands));
  if (value.operands().empty()) return value;
  if (value.size() == 0) return constant(Tensor(value.dtype(), value.shape()));
  if (!has_free_size && std::ranges::all_of(value.operands(), &Value::is_constant)) return fold(value);
  if (Value sizes = with_sizes_folded(value)) return sizes;
  return value.as<op::View>() != nullptr ? simplest_view(value) : value;
}

Value input(Type type, bool shared) { return {op::Input{std::move(type), shared}, {}}; }

Value constant(Tensor tensor) { return {op::Constant{std::move(tensor)}, {}}; }

Value scalar(DType dtype, double value) { return scalar(literal(dtype, value)); }

Value scalar(const Literal& value) { return constant(to_tensor(value)); }

Value full(DType dtype, const Sizes& shape, double value) { return broadcast_to(scalar(dtype, value), shape); }

Value table(Type type, Sizes arguments, std::function<Tensor(const Shape&)> fill) {
  const op::Table made{std::move(type), std::move(arguments), std::move(fill)};
  return is_free(made.arguments) ? Value(made, {}) : constant(evaluate(made, {}));
}

Value size_as(DType dtype, Size size) { return cast(table({DType::i64, {}}, {size}, nullptr), dtype); }

Value integers(const Sizes& values) { return table({DType::i64, {std::ssize(values)}}, values, nullptr); }

Value iota(Size count) {
  return table(
      {DType::i64, {count}}, {count}, +[](const Shape& shape) {
        Tensor tensor(DType::i64, shape);
        const std::span<int64_t> values = tensor.mutable_values<int64_t>();
        std::iota(values.begin(), values.end(), int64_t{0});
        return tensor;
      });
}

Sizes broadcast_shape(const Sizes& a, const Sizes& b) {
  if (a.size() < b.size()) return broadcast_shape(b, a);
  Sizes shape = a;
  for (std::size_t axis = 0; axis < b.size(); ++axis) {
    Size& size = shape[a.size() - b.size() + axis];
    if (size == 1) size = b[axis];
    if (b[axis] == 1 || b[axis] == size) continue;
    throw Error(ErrorKind::bad_model, fmt::format("the shapes {} and {} do not broadcast", to_string(a), to_string(b)));
  }
  return shape;
}

Value map(ScalarOp function, std::vector<Value> operands) {
  int rank = 0;
  std::vector<DType> dtypes;
  for (const Value& x : operands) {
    rank = std::max(rank, x.rank());
    dtypes.push_back(x.dtype());
  }
  for (Value& x : operands) x = with_rank(x, rank);
  return apply(op::Map{function, result_type(function, dtypes)}, std::move(operands));
}

Value cast(const Value& x, DType dtype) { return x.dtype() == dtype ? x : apply(op::Map{ScalarOp::cast, dtype}, {x}); }

Value saturate(const Value& x, DType dtype) { return apply(op::Map{ScalarOp::saturate, dtype}, {cast(x, DType::f32)}); }

Value operator-(const Value& x) { return map(ScalarOp::neg, {x}); }
Value operator+(const Value& a, const Value& b) { return map(ScalarOp::add, {a, b}); }
Value operator-(const Value& a, const Value& b) { return map(ScalarOp::sub, {a, b}); }
Value operator*(const Value& a, const Value& b) { return map(ScalarOp::mul, {a, b}); }
Value operator/(const Value& a, const Value& b) { return map(ScalarOp::div, {a, b}); }

Value reshape(const Value& x, const Sizes& shape) {
  if (identical(shape, x.shape())) return x;
  if (element_count(shape) == x.size()) return apply(dense_view(shape), {x});
  throw Error(ErrorKind::bad_model, fmt::format("cannot reshape {} to {}", to_string(x.shape()), to_string(shape)));
}

Value permute(const Value& x, const Axes& order) {
  if (!std::ranges::is_permutation(order, axis_range(0, x.rank()))) {
    throw Error(ErrorKind::bad_model, fmt::format("{} is no order of the axes of a tensor of shape {}",
                                                  to_string(Shape(order.begin(), order.end())), to_string(x.shape())));
  }
  return apply(op::View{select_axes(x.shape(), order), select_axes(dense_strides(x.shape()), order)}, {x});
}

Value slice(const Value& x, int axis, Size first, Size count, Size step) {
  require_axis(x, axis);
  if (count <= 1) step = 0;
  const auto inside = [&](Size position) { return position >= 0 && position < x.dim(axis); };
  if (count > 0 && !(inside(first) && inside(count - 1) && inside(abs(step)) && inside(first + (count - 1) * step))) {
    throw Error(ErrorKind::bad_model, fmt::format("{} elements from position {} pass the end of axis {} of {}", count,
                                                  first, axis, to_string(x.shape())));
  }
  op::View view = dense_view(x.shape());
  view.offset = count > 0 ? first * view.strides[axis] : Size();
  view.shape[axis] = count;
  view.strides[axis] *= step;
  return apply(view, {x});
}

Value broadcast_to(const Value& x, const Sizes& shape) {
  if (broadcast_shape(x.shape(), shape) != shape) {
    throw Error(ErrorKind::bad_model, fmt::format("cannot broadcast {} to {}", to_string(x.shape()), to_string(shape)));
  }
  const Value aligned = with_rank(x, static_cast<int>(shape.size()));
  return apply(broadcast_view(aligned.shape(), shape), {aligned});
}

Value pad(const Value& x, const Sizes& before, const Sizes& after, const Literal& fill) {
  op::Pad grow{before, after, fill};
  bool grows = false;
  for (Sizes* amounts : {&grow.before, &grow.after}) {
    for (Size& amount : *amounts) {
      amount = std::max<Size>(amount, 0);
      grows = grows || !identical(amount, 0);
    }
  }
  Value result = grows ? apply(grow, {x}) : x;
  for (int axis = 0; axis < x.rank(); ++axis) {
    const Size front = grow.before.at(axis) - before.at(axis);
    const Size back = grow.after.at(axis) - after.at(axis);
    if (!identical(front + back, 0)) result = slice(result, axis, front, result.dim(axis) - front - back);
  }
  return result;
}

Value concat(const std::vector<Value>& parts, int axis) {
  const Value checked(op::Concat{axis}, parts);
  std::vector<Value> filled = parts;
  if (checked.size() > 0) std::erase_if(filled, [](const Value& part) { return part.size() == 0; });
  return filled.size() == 1 ? filled.front() : apply(checked.op(), filled);
}

Value sliding_windows(const Value& x, int first_axis, const std::vector<Window>& windows) {
  op::View view = dense_view(x.shape());
  int axis = first_axis;
  for (const Window& window : windows) {
    require_axis(x, axis);
    if (std::min({window.size, window.stride, window.dilation}) < 1) {
      throw Error(ErrorKind::bad_model, "a window's size, stride and dilation must be positive");
    }
    const Size spare = x.dim(axis) - element_count(Shape{window.size - 1, window.dilation}) - 1;
    view.shape.push_back(window.size);
    view.strides.push_back(view.strides[axis] * std::min<Size>(window.dilation, x.dim(axis)));
    view.shape[axis] = spare < 0 ? Size() : spare / window.stride + 1;
    view.strides[axis] *= std::min<Size>(window.stride, x.dim(axis));
    ++axis;
  }
  return apply(view, {x});
}

Value wrap_indices(const Value& indices, Size size) {
  return map(ScalarOp::wrap_index, {cast(indices, DType::i64), size_as(DType::i64, size)});
}

Value gather(const Value& data, const Value& indices, int axis) { return apply(op::Gather{axis}, {data, indices}); }

Value reduce(ReduceOp function, const Value& x, Axes axes) {
  for (const int axis : axes) require_axis(x, axis);
  std::ranges::sort(axes);
  axes.erase(std::unique(axes.begin(), axes.end()), axes.end());
  std::erase_if(axes, [&](int axis) { return x.dim(axis) == 1; });
  if (axes.empty()) return x;
  return cast(apply(op::Reduce{function, std::move(axes)}, {cast(x, summed_as(x.dtype()))}), x.dtype());
}

Value mean(const Value& x, const Axes& axes) {
  const Value sum = reduce(ReduceOp::sum, cast(x, summed_as(x.dtype())), axes);
  const Size terms = x.size() / std::max<Size>(sum.size(), 1);
  return cast(sum / size_as(sum.dtype(), terms), x.dtype());
}

Value matmul(const Value& a, const Value& b) {
  if (a.rank() == 0 || b.rank() == 0) throw Error(ErrorKind::bad_model, "a matrix product takes no scalars");
  const int rank = std::max({a.rank(), b.rank(), 2});
  const Value product =
      multiply_matrices(with_rank(a, rank), with_rank(b.rank() == 1 ? reshape(b, {b.dim(0), 1}) : b, rank));
  Sizes shape = product.shape();
  if (a.rank() == 1) shape.erase(shape.end() - 2);
  if (b.rank() == 1) shape.pop_back();
  return reshape(product, shape);
}

Value conv(const Value& image, const Value& weights, const op::Conv& geometry) {
  if (weights.is_constant() && weights.size() > 0 && image.size() > 0) {
    if (is_byte(image.dtype()) && weights.dtype() == DType::i8) return apply(geometry, {image, weights});
    if (summed_as(image.dtype()) == DType::f32 && weights.dtype() == image.dtype()) {
      return cast(apply(geometry, {cast(image, DType::f32), cast(weights, DType::f32)}), image.dtype());
    }
  }
  return multiply_windows(image, weights, geometry);
}

Value pointwise_conv(const Value& rows, const Value& matrix) {
  const Size depth = matrix.dim(-2);
  const Size columns = matrix.dim(-1);
  const Value filters = reshape(permute(reshape(matrix, {depth, columns}), {1, 0}), {columns, 1, 1, depth});
  Sizes shape = rows.shape();
  shape.back() = columns;
  return reshape(apply(op::Conv{}, {reshape(rows, {1, 1, rows.size() / depth, depth}), filters}), shape);
}

std::optional<Literal> uniform_value(const Value& x) {
  if (x.constant() == nullptr || x.size() == 0) return std::nullopt;
  const std::span<const std::byte> bytes = x.constant()->bytes();
  const std::size_t width = size_of(x.dtype());
  if (std::memcmp(bytes.data(), bytes.subspan(width).data(), bytes.size() - width) != 0) return std::nullopt;
  return element_of(*x.constant(), 0);
}

}  // namespace anybatch
