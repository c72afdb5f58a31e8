// The type of each core operator's result.
#include <algorithm>

#include "base/error.hpp"
#include "graph/graph.hpp"
#include "graph/lazy_tensor.hpp"

namespace anybatch {
namespace {

using Operands = std::span<const Type>;

void require(bool holds, std::string_view rule, Operands operands) {
  if (holds) return;
  std::string given;
  for (const Type& type : operands) given += (given.empty() ? "" : ", ") + to_string(type);
  throw Error(ErrorKind::bad_model, fmt::format("{}, but got {}", rule, given));
}

/// An amount of padding, which is refused as a size would be if it is negative or too large.
Size checked(Size amount) { return amount >= 0 && amount <= max_elements ? amount : element_count(Sizes{amount}); }

bool has_axis(const Type& x, int axis) { return axis >= 0 && axis < std::ssize(x.shape); }

/// The common sizes of the first `rank` axes.
Sizes broadcast(Operands operands, std::size_t rank) {
  Sizes shape(rank, 1);
  for (const Type& x : operands) {
    ensure(x.shape.size() == operands[0].shape.size(), "operands that broadcast have one rank");
    for (std::size_t axis = 0; axis < rank; ++axis) {
      if (x.shape[axis] == 1) continue;
      require(shape[axis] == 1 || shape[axis] == x.shape[axis], "the shapes must broadcast", operands);
      shape[axis] = x.shape[axis];
    }
  }
  return shape;
}

Type type_of(const op::Input& op, Operands /*none*/) { return op.type; }

Type type_of(const op::Constant& op, Operands /*none*/) {
  return op.lazy ? Type{op.lazy->dtype(), op.lazy->shape()} : Type{op.tensor.dtype(), op.tensor.shape()};
}

Type type_of(const op::Table& op, Operands /*none*/) { return op.type; }

Type type_of(const op::Map& op, Operands operands) {
  std::vector<DType> dtypes;
  for (const Type& x : operands) dtypes.push_back(x.dtype);
  if (op.function == ScalarOp::saturate) {
    ensure(dtypes[0] == DType::f32 && is_integer(op.dtype) && size_of(op.dtype) <= 2, "saturate narrows an f32");
  } else if (op.function != ScalarOp::cast) {
    ensure(result_type(op.function, dtypes) == op.dtype, "a map has its function's type");
  }
  return {op.dtype, broadcast(operands, operands[0].shape.size())};
}

Type type_of(const op::View& op, Operands operands) {
  ensure(op.shape.size() == op.strides.size(), "a view has a stride for each axis");
  if (element_count(op.shape) > 0) {
    Size lowest = op.offset;
    Size highest = op.offset;
    for (std::size_t axis = 0; axis < op.shape.size(); ++axis) {
      (op.strides[axis] < 0 ? lowest : highest) += (op.shape[axis] - 1) * op.strides[axis];
    }
    require(lowest >= 0 && highest < element_count(operands[0].shape), "a view must lie inside its tensor", operands);
  }
  return {operands[0].dtype, op.shape};
}

Type type_of(const op::Pad& op, Operands operands) {
  Type result = operands[0];
  require(op.before.size() == result.shape.size() && op.after.size() == result.shape.size(),
          "padding must be given for each axis", operands);
  require(op.fill.dtype == result.dtype, "the padding value must have the tensor's type", operands);
  for (std::size_t axis = 0; axis < result.shape.size(); ++axis) {
    result.shape[axis] += checked(op.before[axis]) + checked(op.after[axis]);
  }
  return result;
}

Type type_of(const op::Concat& op, Operands operands) {
  require(!operands.empty() && has_axis(operands[0], op.axis), "the axis to join along must exist", operands);
  Type result = operands[0];
  for (Type part : operands.subspan(1)) {
    require(part.shape.size() == result.shape.size(), "joined tensors must have one rank", operands);
    part.shape[op.axis] = result.shape[op.axis] += part.shape[op.axis];
    require(part == result, "joined tensors must agree in type and on their other axes", operands);
  }
  return result;
}

Type type_of(const op::Gather& op, Operands operands) {
  const Sizes& indices = operands[1].shape;
  require(has_axis(operands[0], op.axis) && operands[1].dtype == DType::i64, "a gather takes an axis and int64 indices",
          operands);
  require(operands[0].shape[op.axis] > 0 || element_count(indices) == 0, "nothing can be taken from an empty axis",
          operands);
  Type result = operands[0];
  result.shape.insert(result.shape.erase(result.shape.begin() + op.axis), indices.begin(), indices.end());
  return result;
}

Type type_of(const op::Reduce& op, Operands operands) {
  Type result = operands[0];
  for (const int axis : op.axes) {
    require(has_axis(result, axis), "the axes to reduce must exist", operands);
    result.shape[axis] = 1;
  }
  return result;
}

Type type_of(const op::Scatter& /*op*/, Operands operands) {
  const Type& data = operands[0];
  const Type& indices = operands[1];
  require(data.shape.size() == 2 && indices.shape.size() == 1 && indices.dtype == DType::i64 &&
              operands[2] == Type{data.dtype, {indices.shape[0], data.shape[1]}},
          "a scatter takes a row of updates for each index", operands);
  return data;
}

Type type_of(const op::Scan& /*op*/, Operands operands) {
  ensure(operands[0].shape.size() == 2, "a scan takes rows");
  return operands[0];
}

Type type_of(const op::TopK& op, Operands operands) {
  const Sizes& shape = operands[0].shape;
  ensure(shape.size() == 2, "top-k takes rows");
  require(op.k >= 0 && op.k <= shape[1], fmt::format("the top {} need as many elements", op.k), operands);
  return {DType::i64, {shape[0], op.k}};
}

Type type_of(const op::Nms& op, Operands operands) {
  const Sizes& boxes = operands[0].shape;
  const Sizes& scores = operands[1].shape;
  ensure(boxes.size() == 4 && scores.size() == 3 && operands[2].shape == Sizes{scores[0], scores[1]},
         "NMS takes boxes, scores and ceilings");
  require(boxes == Sizes{scores[0], scores[1], boxes[2] == 1 ? Size(1) : scores[2], 4}, "the boxes must fit the scores",
          operands.first(2));
  // A GPU keeps a position in 32 bits, and a count for each class in shared memory.
  require(scores[1] * scores[2] < int64_t{1} << 31, "NMS takes fewer than 2^31 scores an image", operands.first(2));
  require(op.most_of_a_class == 0 || scores[2] <= 4096, "NMS with a cap for each class takes at most 4096 classes",
          operands.first(2));
  return {DType::i64, {scores[0], op.limit}};
}

Type type_of(const op::Recurrence& op, Operands operands) {
  const Sizes& states = operands[2].shape;
  ensure(states.size() == 4 && states[0] == op.states(), "a recurrence takes its states together");
  const Size steps = operands[0].shape.at(0);
  const Size width = states[3] * op.gates();
  require(operands[0] == Type{DType::f32, {steps, states[1], states[2], width}} &&
              operands[1] == Type{DType::f32, {states[2], states[3] + 1, width}} &&
              operands[3] == Type{DType::i32, {states[1]}},
          "the inputs, weights, states and lengths must fit each other", operands);
  return {DType::f32, {steps + op.states(), states[1], states[2], states[3]}};
}

Type type_of(const op::MatMul& /*op*/, Operands operands) {
  const Sizes& a = operands[0].shape;
  const Sizes& b = operands[1].shape;
  const std::size_t rank = a.size();
  ensure(rank >= 2 && operands[0].dtype == DType::f32 && operands[1].dtype == DType::f32, "matmul takes f32 matrices");
  Sizes shape = broadcast(operands, rank - 2);
  require(a[rank - 1] == b[rank - 2], "the inner sizes of a matrix product must agree", operands);
  shape.insert(shape.end(), {a[rank - 2], b[rank - 1]});
  return {DType::f32, shape};
}

Type type_of(const op::Conv& op, Operands operands) {
  const Type& image = operands[0];
  const Type& weights = operands[1];
  const bool integer = is_byte(image.dtype) && weights.dtype == DType::i8;
  const bool is_real = image.dtype == weights.dtype && (image.dtype == DType::f32 || image.dtype == DType::u8);
  ensure(integer || is_real, "conv takes f32 or 8-bit operands");
  return {integer ? DType::i32 : DType::f32, convolved_shape(op, image.shape, weights.shape)};
}

Type type_of(const op::Normalize& op, Operands operands) {
  require(is_float(operands[0].dtype), "a norm or a softmax takes floats", operands);
  for (const int axis : op.axes) require(has_axis(operands[0], axis), "the axes to normalize must exist", operands);
  return operands[0];
}

Type type_of(const op::Attention& /*op*/, Operands operands) { return type_of(op::MatMul{}, operands); }

}  // namespace

Sizes convolved_shape(const op::Conv& op, const Sizes& image, const Sizes& weights) {
  ensure(image.size() == 4 && weights.size() == 4, "conv takes operands of rank 4");
  if (op.groups < 1 || image[3] % op.groups != 0 || image[3] / op.groups != weights[3] || weights[0] % op.groups != 0) {
    throw Error(ErrorKind::bad_model, fmt::format("{} filters of {} channels in {} groups do not fit {} input channels",
                                                  weights[0], weights[3], op.groups, image[3]));
  }
  Sizes result{image[0], 0, 0, weights[0]};
  for (int axis = 0; axis < 2; ++axis) {
    const Size stride = op.stride.at(axis);
    const Size taps = weights[axis + 1];
    if (std::min<Size>({stride, op.dilation.at(axis), taps}) < 1 || op.pad_before.at(axis) < 0 ||
        op.pad_after.at(axis) < 0) {
      throw Error(ErrorKind::bad_model,
                  "a filter's size, stride and dilation must be positive, and its padding not negative");
    }
    const Size reach = element_count(Sizes{taps - 1, op.dilation.at(axis)}) + 1;
    const Size padded = image[axis + 1] + checked(op.pad_before.at(axis)) + checked(op.pad_after.at(axis));
    if (padded < reach) {
      throw Error(
          ErrorKind::bad_model,
          fmt::format("a filter that spans {} does not fit an input of size {} with its padding", reach, padded));
    }
    result[axis + 1] = (padded - reach) / stride + 1;
  }
  return result;
}

bool is_ordered(const Op& op) {
  return std::holds_alternative<op::Scatter>(op) || std::holds_alternative<op::Scan>(op) ||
         std::holds_alternative<op::TopK>(op) || std::holds_alternative<op::Nms>(op) ||
         std::holds_alternative<op::Recurrence>(op);
}

bool is_composite(const Op& op) {
  return std::holds_alternative<op::Normalize>(op) || std::holds_alternative<op::Attention>(op);
}

Axes* reduced_axes(Op& op) {
  if (auto* reduce = std::get_if<op::Reduce>(&op)) return &reduce->axes;
  auto* norm = std::get_if<op::Normalize>(&op);
  return norm != nullptr ? &norm->axes : nullptr;
}

Arithmetic* arithmetic_in(Op& op) {
  if (auto* conv = std::get_if<op::Conv>(&op)) return &conv->arithmetic;
  if (auto* matmul = std::get_if<op::MatMul>(&op)) return &matmul->arithmetic;
  auto* attention = std::get_if<op::Attention>(&op);
  return attention != nullptr ? &attention->arithmetic : nullptr;
}

Tensor op::Table::contents() const {
  const Shape numbers = arguments;
  return fill ? fill(numbers) : Tensor::copy_of({std::span(numbers), type.shape});
}

void for_each_size(Op& op, const SizeVisitor& visit) {
  const auto all = [&](auto&... lists) { (std::ranges::for_each(lists, std::cref(visit)), ...); };
  std::visit(Overloaded{[&](op::Input& input) { all(input.type.shape); },
                        [&](op::Table& table) { all(table.type.shape, table.arguments); },
                        [&](op::View& view) {
                          all(view.shape, view.strides);
                          visit(view.offset);
                        },
                        [&](op::Pad& pad) { all(pad.before, pad.after); }, [&](op::TopK& top) { visit(top.k); },
                        [&](op::Conv& conv) { all(conv.pad_before, conv.pad_after); }, [](auto& /*has no sizes*/) {}},
             op);
}

Type infer(const Op& op, std::span<const Type> operands) {
  Type type = std::visit([&](const auto& specific) { return type_of(specific, operands); }, op);
  element_count(type.shape);  // Refuses a shape past the limit.
  return type;
}

}  // namespace anybatch
