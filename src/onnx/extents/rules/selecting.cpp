#include <algorithm>

#include "onnx/extents/rules/rules.hpp"
#include "onnx/ops/detection.hpp"

namespace anybatch::onnx {
namespace {

Value flat(const Value& x) { return reshape(x, {x.size()}); }

/// What a sort puts after every number.
Value last_in_order(DType dtype, bool largest) {
  return scalar(dtype, largest ? -INFINITY : is_float(dtype) ? NAN : INFINITY);
}

/// The `count` rows from number `first` on, `step` apart, which are known to exist.
Counted rows_from(Extents& extents, const Counted& x, int axis, const Amount& first, const Amount& count,
                  int64_t step) {
  const Axis own = x.axis(axis);
  const std::optional<Size> start = first.known();
  if (start == Size(0) && step == 1 && count.equals(own.count())) return x;
  const Size room = ceil_div(own.bound - (step > 0 ? std::min(start.value_or(0), own.bound) : Size()), std::abs(step));
  Layout layout = x.layout();
  layout[axis] = extents.first(count, std::min(room, count.limits().high.value_or(room)));
  const Size bound = layout[axis].bound;
  if (bound == 0) return {slice(x.value, axis, 0, 0), layout};
  if (own.bound == 1) return {x.value, layout};
  if (start && step > 0) {
    const Value before_end = extents.packed(x, axis, *start + (bound - 1) * step + 1);
    return {slice(before_end, axis, *start, bound, step), layout};
  }
  const Value at = first.value() + extents.positions().all(bound) * Size(step);
  return {gather(extents.packed(x, axis).value, min(max(at, 0.0), size_as(DType::i64, own.bound - 1)), axis), layout};
}

Counted sliced(Extents& extents, const Counted& x, int axis, const Amount& start, const Amount& end, int64_t step) {
  require(step != 0 && step > -max_elements && step < max_elements, "a step is 0, or too long");
  const Axis own = x.axis(axis);
  const std::optional<Size> last = end.known();
  if (own.extent != nullptr && own.is_packed() && step == 1 && start.known() == Size(0) && last && *last >= 0) {
    if (*last >= own.bound) return x;
    // Counted anew, so that nothing needs the rows that are left out.
    Layout layout = x.layout();
    layout[axis] = extents.where_live(extents.positions().first_rows(own.extent->live, 0, *last), true);
    return {extents.packed(x, axis, *last), layout};
  }
  Amounts& amounts = extents.amounts();
  const Value size = own.count().value();
  const int64_t back = step < 0 ? 1 : 0;
  const auto clamped = [&](const Amount& given, int64_t low) {
    const std::optional<Size> known = given.known();
    const Value at = known ? size_as(DType::i64, std::clamp<Size>(*known, -own.bound - 1, own.bound)) : given.value();
    return min(max(where(is_negative(at), at + size, at), static_cast<double>(low)), size - Size(back));
  };
  // Models made for ONNX Runtime rely on the largest integer meaning "to the end" backwards too.
  const bool to_the_end = step < 0 && (last == Size(INT32_MAX) || last == Size(INT64_MAX));
  if (step < 0 && !last) extents.assume(less(end.value(), scalar(DType::i64, INT32_MAX)));
  const Value first = clamped(start, 0);
  const Value stop = to_the_end ? scalar(DType::i64, -1) : clamped(end, -back);
  Value length = max(step < 0 ? first - stop : stop - first, 0.0);
  // A window that moves is no longer than its ends are apart, wherever it lies.
  if (step > 0 && start.is_within(INT32_MAX) && end.is_within(INT32_MAX) && start.limits().low >= Size(0) &&
      end.limits().low >= Size(0))
    length = min(length, max(end.plus(start, -1).value(), 0.0));
  const auto stride = static_cast<double>(std::abs(step));
  const Value count = stride == 1 ? length : (length + (stride - 1)) / stride;
  return rows_from(extents, x, axis, amounts.of(first), amounts.of(count), step);
}

/// Whether a Slice is written as from a number to the next, as TensorFlow takes one row.
bool takes_one_row(const NodeContext& node) {
  if (!node.has_input(2) || node.input(2).size() != 1) return false;
  Value end = without_reshapes(node.input(2));
  while (end.is(ScalarOp::cast)) end = Value(without_reshapes(end.operand(0)));
  Value start = without_reshapes(node.input(1));
  while (start.is(ScalarOp::cast)) start = Value(without_reshapes(start.operand(0)));
  return end.is(ScalarOp::add) && is_all(end.operand(1), 1) && is_same(without_reshapes(end.operand(0)), start);
}

std::vector<Amount> list_of(const Site& site, std::string_view name, int i) {
  if (site.node.has_input(i)) return site.amounts(i);
  std::vector<Amount> amounts;
  for (const int64_t number : site.node.integers(name)) amounts.emplace_back(number);
  return amounts;
}

}  // namespace

Operands carry_non_zero(const Site& site) {
  Counted x = site.input(0);
  if (x.rank() == 0) x = Counted(reshape(x.value, {1}));
  const Axis found = site.extents.where_live(flat(both(cast(x.value, DType::boolean), live_in(x.layout()))), false);
  std::vector<Value> coordinates;
  coordinates.reserve(x.rank());
  for (int axis = 0; axis < x.rank(); ++axis)
    coordinates.push_back(
        flat(broadcast_to(along(site.extents.numbers(x.axis(axis)), axis, x.rank()), x.value.shape())));
  return site.result(stack(coordinates, 0), {{x.rank()}, found});
}

Operands carry_compress(const Site& site) {
  Counted x = site.input(0);
  if (!site.node.has("axis")) x = reshaped(site.extents, x, {std::nullopt});
  const int axis = site.node.axis(x.rank(), 0);
  Counted condition = site.input(1);
  require(condition.rank() == 1, "the condition must be a vector");
  Layout layout = x.layout();
  if (layout[axis].extent == nullptr && !condition.has_extents()) {
    condition = Counted(resized(condition.value, 0, layout[axis].bound));
  }
  const Axis own = site.extents.common(layout[axis], condition.axis(0));
  const Value is_kept = cast(site.extents.conformed(condition, 0, own).value, DType::boolean);
  layout[axis] = site.extents.where_live(both(is_kept, live_in({own})), false);
  return site.result(site.extents.conformed(x, axis, own).value, layout);
}

Operands carry_nms(const Site& site) {
  Counted boxes = site.input(0);
  Counted scores = site.input(1);
  require(boxes.rank() == 3 && scores.rank() == 3, "the boxes and the scores must have three axes");
  const Axis candidates = site.extents.common(boxes.axis(1), scores.axis(2));
  boxes = site.extents.conformed(site.extents.conformed(boxes, 1, candidates), 2, {4});
  scores = site.extents.conformed(scores, 2, candidates);
  if (boxes.extents[0] != nullptr || scores.extents[0] != nullptr || scores.extents[1] != nullptr) throw NeedsValue();
  const Size images = scores.value.dim(0);
  const Size classes = scores.value.dim(1);
  const Size size = candidates.bound;
  require(boxes.value.dim(0) == images, "the boxes do not fit the scores");

  for (int i = 2; i < site.node.input_count(); ++i) {
    if (site.node.has_input(i)) site.fixed(i);
  }
  op::Nms rule = nms_thresholds(site.node);
  const bool has_limit = site.node.has_input(2) && site.node.input(2).size() > 0;
  const Amount limit = has_limit ? site.amounts(2).at(0) : Amount(0);
  rule.limit = std::clamp<Size>(limit.limits().high.value_or(too_many_survivors), 0, too_many_survivors);
  if (!size.is_free()) rule.limit = std::min<int64_t>(rule.limit, size);
  if (images * classes * rule.limit == 0) return {full(DType::i64, {0, 3}, 0)};

  // Each class of each image is a contest of its own, in which NaN takes no part.
  const Size contests = images * classes;
  if (contests * size * 4 > largest_bounded_tensor) throw NeedsValue();
  const Value corners = broadcast_to(unsqueeze(nms_corners(site.node, boxes.value), 1), {images, classes, size, 4});
  const Value ranked = cast(masked(scores, {2}, like(scores.value, NAN)), DType::f32);
  const Value found = apply(rule, {reshape(corners, {contests, size, 1, 4}), reshape(ranked, {contests, size, 1}),
                                   reshape(ranked, {contests, size})});
  Value live = less_equal(scalar(DType::i64, 0), found);
  if (!limit.known()) live = live & less(site.extents.positions().all(rule.limit), limit.value());
  const Axis survivors = site.extents.where_live(flat(live), contests == 1);
  const Sizes shape{images, classes, rule.limit};
  return site.result(stack({flat(broadcast_to(along(iota(images), 0, 3), shape)),
                            flat(broadcast_to(along(iota(classes), 1, 3), shape)),
                            gather(site.extents.numbers(candidates), max(flat(found), 0.0), 0)},
                           1),
                     {survivors, {3}});
}

Operands carry_top_k(const Site& site) {
  Extents& extents = site.extents;
  const Counted x = site.input(0);
  const int axis = site.node.axis(x.rank(), -1);
  const Axis own = x.axis(axis);
  const Amount k = site.node.opset() >= 10 ? site.amounts(1).at(0) : Amount(site.node.integer("k"));
  extents.assume(less_equal(scalar(DType::i64, 0), k.value()));
  extents.assume(less_equal(k.value(), own.count().value()));
  const Amount count = k.known() ? k : extents.amounts().of(min(max(k.value(), 0.0), size_as(DType::i64, own.bound)));
  Layout layout = x.layout();
  layout[axis] = extents.first(count, count.limits().high.value_or(own.bound));

  const Value keys = masked(x, {axis}, last_in_order(x.value.dtype(), site.node.flag("largest", true)));
  const Value at = site.node.all_as("TopK", {keys, integers({layout[axis].bound})}, {{"k", {}}}).at(1).tensor;
  if (!own.is_packed() && at.size() > 0) {
    // A dead position is taken for a live one that it precedes and ties with.
    const Value is_wrong = both(negated(gather(own.extent->live, at, 0)), live_in(layout));
    extents.assume(negated(cast(reduce(ReduceOp::max, cast(flat(is_wrong), DType::i32), {0}), DType::boolean)));
  }
  return {site.result(take_along(x.value, at, axis), layout).front(),
          site.result(gather(extents.numbers(own), at, 0), layout).front()};
}

Operands carry_slice(const Site& site) {
  Counted x = site.input(0);
  const std::vector<Amount> starts = list_of(site, "starts", 1);
  const std::vector<Amount> ends = list_of(site, "ends", 2);
  const Shape steps = site.node.has_input(4) ? known_integers(site.fixed(4)) : Shape(starts.size(), 1);
  Axes axes = checked_axes(site.known_list("axes", 3), x.rank());
  if (axes.empty()) axes = axis_range(0, static_cast<int>(starts.size()));
  require(ends.size() == starts.size() && axes.size() == starts.size() && steps.size() == starts.size(),
          "starts, ends, axes and steps differ in length");
  for (std::size_t i = 0; i < axes.size(); ++i) {
    Layout layout = x.layout();
    if (!starts[i].known() && steps[i] == 1 && takes_one_row(site.node)) {
      const Value start = starts[i].value();
      site.extents.assume(less_equal(like(start, 0), start) & less(start, x.axis(axes[i]).count().value()) &
                          equal(start + 1, ends[i].value()));
      if (x.value.dim(axes[i]) == 0) throw NeedsValue();
      return site.result(rows_from(site.extents, x, axes[i], starts[i], Amount(1), 1));
    }
    if (layout.at(axes[i]).extent != nullptr || !starts[i].known() || !ends[i].known()) {
      x = sliced(site.extents, x, axes[i], starts[i], ends[i], steps[i]);
      continue;
    }
    const Value part = site.node.as("Slice",
                                    {x.value, reshape(starts[i].value(), {1}), reshape(ends[i].value(), {1}),
                                     integers({axes[i]}), integers({steps[i]})},
                                    {{"starts", {}}, {"ends", {}}, {"axes", {}}});
    layout[axes[i]] = {part.dim(axes[i])};
    x = {part, layout};
  }
  return site.result(x);
}

Operands carry_split(const Site& site) {
  const Counted x = site.input(0);
  const int axis = site.node.axis(x.rank(), 0);
  const std::vector<Amount> lengths = list_of(site, "split", 1);
  Operands parts;
  if (lengths.empty()) {
    if (site.node.output_count() == 1) return site.result(x);
    if (x.extents[axis] != nullptr) throw NeedsValue();
    Layout layout = x.layout();
    for (const Operand& part : site.lowered({x.value})) {
      layout[axis] = {part.tensor.dim(axis)};
      parts.push_back(site.result(part.tensor, layout).front());
    }
    return parts;
  }
  Amount first;
  for (const Amount& length : lengths) {
    site.extents.assume(less_equal(scalar(DType::i64, 0), length.value()));
    const Value most = size_as(DType::i64, x.value.dim(axis));
    const Amount count = site.extents.amounts().of(min(max(length.value(), 0.0), most));
    site.extents.assume_equal(count, length);
    parts.push_back(site.result(rows_from(site.extents, x, axis, first, count, 1)).front());
    first = first.plus(count);
  }
  site.extents.assume_equal(first, x.axis(axis).count());
  return parts;
}

}  // namespace anybatch::onnx
