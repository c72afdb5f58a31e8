#include "onnx/extents/extents.hpp"

#include <algorithm>

#include "builder/functions.hpp"
#include "onnx/extents/open_axes.hpp"
#include "onnx/node_context.hpp"

namespace anybatch::onnx {

Counted::Counted(const Value& tensor, const Layout& layout) : value(tensor) {
  if (tensor.shape() != bounds_of(layout)) throw NeedsValue();
  for (const Axis& axis : layout) extents.push_back(axis.extent);
}

Layout Counted::layout(int first, int last) const {
  Layout axes;
  for (int number = first; number < last; ++number) axes.push_back(axis(number));
  return axes;
}

bool Counted::has_extents() const { return std::ranges::count(extents, nullptr) < std::ssize(extents); }

Sizes bounds_of(const Layout& layout) {
  Sizes shape;
  for (const Axis& axis : layout) shape.push_back(axis.bound);
  return shape;
}

Layout joined(Layout first, const Layout& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

Value both(const Value& a, const Value& b) { return a && b ? a & b : a ? a : b; }

Value negated(const Value& x) { return map(ScalarOp::bit_not, {x}); }

Value live_in(const Layout& layout, const Axes& axes) {
  Value live;
  for (const int axis : axes) {
    if (const Extent* extent = layout.at(axis).extent)
      live = both(live, along(extent->live, axis, static_cast<int>(layout.size())));
  }
  return live;
}

Value live_in(const Layout& layout) { return live_in(layout, axis_range(0, static_cast<int>(layout.size()))); }

Value masked(const Counted& x, const Axes& axes, const Value& fill) {
  const Value live = live_in(x.layout(), axes);
  return live ? where(live, x.value, fill) : x.value;
}

Value unbroadcast(const Value& x) {
  Value own = x;
  const auto* view = x.as<op::View>();
  for (int axis = 0; view != nullptr && axis < x.rank(); ++axis) {
    if (identical(view->strides[axis], 0) && x.dim(axis) > 1) own = slice(own, axis, 0, 1);
  }
  return own;
}

Value resized(const Value& x, int axis, Size size) { return pad_axis(x, axis, 0, size - x.dim(axis)); }

Axis Extents::add(Extent extent) { return {extent.live.size(), &extents_.emplace_back(std::move(extent))}; }

Axis Extents::where_live(const Value& live, bool is_packed, const std::optional<Amount>& count) {
  const Size bound = live.size();
  if (bound == 0) return {0};
  for (const Extent& extent : in_scope()) {
    if (is_same(extent.live, live)) return {bound, &extent};
  }
  if (count) return add({live, *count, is_packed});
  if (bound > INT32_MAX) throw NeedsValue();
  const Value total = cast(reshape(sum(cast(live, DType::i32), {0}), {}), DType::i64);
  if (!total.is_constant()) amounts_.declare(total, bound);
  return add({live, amounts_.of(total), is_packed});
}

Axis Extents::first(const Amount& count, Size bound) {
  if (const std::optional<Size> known = count.known()) return {*known};
  for (const Extent& extent : in_scope()) {
    if (extent.is_packed && identical(extent.live.size(), bound) && extent.count.equals(count)) return {bound, &extent};
  }
  return where_live(less(positions_.all(bound), count.value()), true, count);
}

Axis Extents::of_size(const Amount& size) {
  if (const std::optional<Size> known = size.known()) {
    require(*known >= 0, "a size is negative");
    return {*known};
  }
  for (const Extent& extent : in_scope()) {
    if (extent.count.equals(size)) return {extent.live.size(), &extent};
  }
  assume(less_equal(scalar(DType::i64, 0), size.value()));
  Amount count = amounts_.of(max(size.value(), 0.0));
  if (!count.is_within(INT32_MAX)) {
    if (!allows_open_axes) throw NeedsValue();
    assume(less_equal(count.value(), scalar(DType::i64, open_bound)));
    count = amounts_.of(min(count.value(), open_bound));
  }
  return first(count, count.limits().high.value_or(0));
}

Axis Extents::chained(const Layout& parts) {
  constexpr std::size_t few = 4;
  Extent whole;
  std::vector<Value> lives;
  for (const Axis& part : parts) {
    lives.push_back(part.extent != nullptr ? part.extent->live : full(DType::boolean, {part.bound}, 1));
    whole.count = whole.count.plus(part.count());
    whole.parts.emplace_back(part.bound, part.count());
  }
  whole.live = concat(lives, 0);
  const auto is_fixed = [](const Axis& part) { return part.extent == nullptr; };
  if (std::ranges::all_of(parts, is_fixed)) return {whole.live.size()};
  for (const Extent& extent : in_scope()) {
    if (is_same(extent.live, whole.live)) return {whole.live.size(), &extent};
  }
  whole.is_packed = std::all_of(parts.begin(), parts.end() - 1, is_fixed) && parts.back().is_packed();
  if (parts.size() > few || !std::ranges::all_of(parts, &Axis::is_packed)) whole.parts.clear();
  return add(std::move(whole));
}

Axis Extents::repeated(const Extent& base, Size outer, Size inner) {
  const Size bound = base.live.size();
  if (outer * inner == 1) return {bound, &base};
  if (outer * inner == 0) return {0};
  for (const Extent& extent : in_scope()) {
    if (extent.base == &base && identical(extent.outer, outer) && identical(extent.inner, inner))
      return {extent.live.size(), &extent};
  }
  const Value live = reshape(broadcast_to(along(base.live, 1, 3), {outer, bound, inner}), {outer * bound * inner});
  return add({live, Amount().plus(base.count, outer * inner), base.is_packed && outer == 1, &base, outer, inner});
}

Axis Extents::common(const Axis& a, const Axis& b) {
  if (a.extent == nullptr || a.extent == b.extent) return a;
  if (b.extent == nullptr) return b;
  const Axis& smaller = b.bound < a.bound ? b : a;
  return smaller.is_packed() ? smaller : first(smaller.count(), smaller.bound);
}

Value Extents::running_count(const Extent& extent) {
  Value& sums = running_counts_[&extent];
  if (!sums)
    sums = reshape(apply(op::Scan{ReduceOp::sum}, {unsqueeze(cast(extent.live, DType::i32), 0)}), extent.live.shape());
  return sums;
}

Value Extents::numbers(const Axis& axis) {
  if (axis.extent == nullptr) return positions_.all(axis.bound);
  Value& numbers = numbers_[axis.extent];
  if (!numbers) {
    numbers = axis.is_packed() ? positions_.fresh(axis.bound) : cast(running_count(*axis.extent) - 1, DType::i64);
  }
  return numbers;
}

Value Extents::places(const Extent& extent, Size count) {
  for (const Value& known : places_[&extent]) {
    if (identical(known.size(), count)) return known;
  }
  const Size bound = extent.live.size();
  const Value last = size_as(DType::i64, bound - 1);
  if (!extent.parts.empty()) {
    // Each row moves past the dead positions of the parts before its own.
    const Value numbers = positions_.all(count);
    Value place = numbers;
    Amount before;
    for (const auto& [room, used] : std::span(extent.parts).first(extent.parts.size() - 1)) {
      before = before.plus(used);
      place = place + where(less(numbers, before.value()), like(last, 0), Amount(room).plus(used, -1).value());
    }
    return places_[&extent].emplace_back(min(max(place, 0.0), last));
  }
  // A binary search for each row, which unlike a scatter needs no order among threads.
  const Value wanted = cast(positions_.all(count), DType::i32);
  int64_t step = 1;
  while (2 * step < bound) step *= 2;
  Value place = full(DType::i64, {1}, 0);
  for (; step > 0; step /= 2) {
    const Value probe = min(place + static_cast<double>(step - 1), last);
    place = where(less_equal(gather(running_count(extent), probe, 0), wanted), min(probe + 1, last), place);
  }
  return places_[&extent].emplace_back(place);
}

Value Extents::positions_of(const Counted& indices, const Axis& axis) {
  const auto is_of_axis = [&](const Value& source) {
    if (axis.extent == nullptr) return positions_.is_all(source) && source.size() <= axis.bound;
    const auto own = numbers_.find(axis.extent);
    return own != numbers_.end() && own->second == source;
  };
  if (Value known = positions_.behind(indices.value, is_of_axis)) return known;

  Value at = cast(unbroadcast(indices.value), DType::i64);
  Value size = axis.count().value();
  if (const Value is_checked = both(live_in(indices.layout()), is_taken)) {
    at = where(is_checked, at, like(at, 0));
    if (axis.extent != nullptr) size = where(is_checked, size, like(size, 1));
  }
  // Were an assumption to fail, a count might pass its bound.
  at = map(ScalarOp::wrap_index, {at, min(size, size_as(DType::i64, axis.bound))});
  if (!axis.is_packed()) at = gather(places(*axis.extent, axis.bound), at, 0);
  return broadcast_to(at, indices.value.shape());
}

Value Extents::packed(const Counted& x, int axis, Size bound) {
  if (x.axis(axis).is_packed() || bound == 0)
    return bound < x.value.dim(axis) ? positions_.first_rows(x.value, axis, bound) : resized(x.value, axis, bound);
  return gather(x.value, places(*x.extents[axis], bound), axis);
}

Counted Extents::packed(const Counted& x, int axis) {
  const Axis own = x.axis(axis);
  return own.is_packed() ? x : conformed(x, axis, first(own.count(), own.bound));
}

Counted Extents::conformed(const Counted& x, int axis, const Axis& wanted) {
  const Axis own = x.axis(axis);
  if (own.extent == wanted.extent && own.bound == wanted.bound) return x;
  assume_equal(own.count(), wanted.count());
  Layout layout = x.layout();
  layout[axis] = wanted;
  if (wanted.is_packed()) return {packed(x, axis, wanted.bound), layout};
  const Value numbered = min(max(numbers(wanted), 0.0), size_as(DType::i64, own.bound - 1));
  return {gather(x.value, own.is_packed() ? numbered : gather(places(*own.extent, own.bound), numbered, 0), axis),
          layout};
}

Counted Extents::conformed(Counted x, const Layout& layout) {
  const int missing = static_cast<int>(layout.size()) - x.rank();
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (!x.axis(axis).is_single()) x = conformed(x, axis, layout.at(missing + axis));
  }
  return x;
}

Layout Extents::broadcast(Layout a, Layout b) {
  if (a.size() < b.size()) std::swap(a, b);
  for (std::size_t i = 0; i < b.size(); ++i) {
    Axis& axis = a[a.size() - b.size() + i];
    if (!b[i].is_single()) axis = axis.is_single() ? b[i] : common(axis, b[i]);
  }
  return a;
}

void Extents::assume(const Value& condition) {
  const Value holds = reshape(condition, {});
  if (const std::optional<Size> known = amounts_.of(holds).known()) {
    if (*known == 0) throw NeedsValue();
    return;
  }
  const Value assumption = is_taken ? holds | negated(is_taken) : holds;
  if (std::ranges::none_of(assumptions, [&](const Value& made) { return is_same(made, assumption); }))
    assumptions.push_back(assumption);
}

void Extents::assume_equal(const Amount& a, const Amount& b) {
  if (!a.equals(b)) assume(equal(a.value(), b.value()));
}

}  // namespace anybatch::onnx
