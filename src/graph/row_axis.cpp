#include "graph/row_axis.hpp"

#include <algorithm>
#include <cstring>

#include "graph/affine.hpp"

namespace anybatch {
namespace {

using enum AxisFate::Kind;

/// Whether a view reads only the first row.
bool stays_in_first_row(const RowAxis& rows, const op::View& view) {
  const int64_t period = rows.stride * rows.count;
  int64_t corner = view.offset;
  int64_t reach = 0;
  for (std::size_t axis = 0; axis < view.shape.size(); ++axis) {
    corner += (view.shape[axis] - 1) * std::min<int64_t>(view.strides[axis], 0);
    reach += (view.shape[axis] - 1) * (std::abs(view.strides[axis]) % period);
  }
  return corner % period + reach < rows.stride;
}

AxisFate fate_in_conv(const Value& value, const op::Conv& conv, int axis) {
  if (axis == 0) return {carried, 0};
  if (axis == 3) return {conv.groups == 1 ? mixed : moved};
  const int64_t taps = value.operand(1).dim(axis);
  const int64_t stride = conv.stride.at(axis - 1);
  if (taps > stride) return {mixed};
  return {stride == 1 && value.dim(axis) == value.operand(0).dim(axis) ? carried : moved, axis};
}

AxisFate fate_in_gather(const Value& value, int along, int operand, int axis) {
  if (operand == 1) return {carried, along + axis};
  if (axis == along) return {moved};
  return {carried, axis < along ? axis : axis + value.operand(1).rank() - 1};
}

/// Only the sequences are apart.
AxisFate fate_in_recurrence(int operand, int axis) {
  const bool counts_sequences = operand == 3 || (operand != 1 && axis == 1);
  return {counts_sequences ? carried : mixed, 1};
}

}  // namespace

RowAxis RowAxis::at(const Shape& shape, Place place, int64_t count) {
  return {count, dense_strides(shape).at(place.axis) * place.run};
}

std::optional<RowAxis::Place> RowAxis::place_in(const Shape& shape) const {
  int64_t inner = 1;
  for (int axis = static_cast<int>(shape.size()) - 1; axis >= 0 && inner > 0 && stride % inner == 0; --axis) {
    if (shape[axis] % (stride / inner * count) == 0) return Place{axis, stride / inner};
    inner *= shape[axis];
  }
  return std::nullopt;
}

std::optional<RowAxis> RowAxis::through(const op::View& view) const {
  const op::View joined = with_fewest_axes(view);
  for (int axis = 0; axis < std::ssize(joined.shape); ++axis) {
    const int64_t step = joined.strides[axis];
    if (step <= 0 || stride % step != 0 || joined.shape[axis] % (stride / step * count) != 0) continue;
    op::View first = joined;
    first.shape[axis] = stride / step;
    if (stays_in_first_row(*this, first)) return at(joined.shape, {axis, stride / step}, count);
  }
  return std::nullopt;
}

Tensor RowAxis::first_row(const Tensor& tensor) const {
  Tensor row(tensor.dtype(), {tensor.size() / count});
  const std::size_t run = stride * size_of(tensor.dtype());
  for (std::size_t at = 0; at < row.bytes().size(); at += run) {
    std::memcpy(&row.mutable_bytes()[at], &tensor.bytes()[at * count], run);
  }
  return row;
}

std::optional<int64_t> RowAxis::step_of(const Tensor& tensor) const {
  const std::span<const std::byte> bytes = tensor.bytes();
  const std::size_t run = stride * size_of(tensor.dtype());
  bool alike = true;
  for (std::size_t at = 0; alike && at < bytes.size(); at += run * count) {
    alike = std::memcmp(&bytes[at], &bytes[at + run], run * (count - 1)) == 0;
  }
  if (alike) return 0;
  if (tensor.dtype() != DType::i64) return std::nullopt;
  const std::span<const int64_t> indices = tensor.values<int64_t>();
  if (!std::ranges::all_of(indices, [](int64_t i) { return i >= 0 && i <= max_elements; })) return std::nullopt;
  const int64_t step = indices[stride] - indices[0];
  for (int64_t i = 0; i < tensor.size(); ++i) {
    if (i / stride % count > 0 && indices[i] - indices[i - stride] != step) return std::nullopt;
  }
  return step;
}

AxisFate fate_of(const Value& value, int operand, int axis) {
  const auto unless = [&](bool exception, AxisFate::Kind kind) { return AxisFate{exception ? kind : carried, axis}; };
  return std::visit(
      Overloaded{[&](const op::Pad& pad) { return unless(pad.before[axis] + pad.after[axis] > 0, moved); },
                 [&](const op::Gather& gather) { return fate_in_gather(value, gather.axis, operand, axis); },
                 [&](const op::Reduce& reduce) { return unless(std::ranges::count(reduce.axes, axis) > 0, mixed); },
                 [&](const op::Normalize& norm) { return unless(std::ranges::count(norm.axes, axis) > 0, mixed); },
                 [&](const op::Scatter&) { return unless(axis == 0, moved); },
                 [&](const op::Scan&) { return unless(axis == 1, mixed); },
                 [&](const op::TopK&) { return unless(axis == 1, mixed); },
                 [&](const op::Nms&) { return unless(axis > 0, mixed); },
                 [&](const op::Recurrence&) { return fate_in_recurrence(operand, axis); },
                 [&](const op::MatMul&) { return unless(axis == value.rank() - 1 - operand, mixed); },
                 [&](const op::Attention&) { return unless(axis == value.rank() - 1 - operand, mixed); },
                 [&](const op::Conv& conv) { return operand == 0 ? fate_in_conv(value, conv, axis) : AxisFate{mixed}; },
                 [&](const auto&) {
                   return AxisFate{carried, axis};
                 }},
      value.op());
}

}  // namespace anybatch
