#include "builder/lazy_constants.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "builder/build.hpp"
#include "interpreter/evaluate.hpp"

namespace anybatch {
namespace {

Value constant_of(std::shared_ptr<const LazyTensor> lazy) { return {op::Constant{{}, std::move(lazy)}, {}}; }

/// `value` is an operator of one lazy constant. `step` tells it from all else that could be made of that.
Value deferred(const Value& value, std::string_view step, std::optional<StoredCodes> stored) {
  const std::shared_ptr<const LazyTensor> source = value.operand(0).lazy();
  const bool widens = is_half(source->dtype()) && value.dtype() == DType::f32;
  return lazy_constant(value.type(),
                       {.name = fmt::format("{} as {}", source->recipe().name, step),
                        .make = [source, op = value.op()] { return evaluate(op, std::array{source->made()}); },
                        .stored = std::move(stored),
                        .halves = widens ? source : nullptr});
}

Value deferred_cast(const Value& value) {
  return deferred(value, name_of(value.dtype()), value.operand(0).lazy()->recipe().stored);
}

/// Null unless the view only puts the axes of its operand, or of a reshape of that, in another order.
Value deferred_transpose(const Value& value, const op::View& view) {
  const Shape shape = view.shape;
  const Strides strides = view.strides;
  Axes as_stored = axis_range(0, value.rank());
  std::erase_if(as_stored, [&](int axis) { return shape[axis] == 1; });
  std::ranges::sort(as_stored, std::greater<>(), [&](int axis) { return strides[axis]; });
  const Shape stored_shape = select_axes(shape, as_stored);
  if (value.size() != value.operand(0).size() || select_axes(strides, as_stored) != dense_strides(stored_shape))
    return {};
  if (const auto halves = value.operand(0).lazy()->recipe().halves)
    return cast(apply(view, {constant_of(halves)}), DType::f32);

  std::optional<StoredCodes> stored;
  const StoredCodes* before = stored_codes(value.operand(0));
  if (const auto groups = before != nullptr ? before->axes_by(stored_shape) : std::nullopt) {
    stored = *before;
    stored->axes.clear();
    for (int axis = 0; axis < value.rank(); ++axis) {
      if (shape[axis] == 1) continue;
      const auto& group = groups->at(std::ranges::find(as_stored, axis) - as_stored.begin());
      stored->axes.insert(stored->axes.end(), group.begin(), group.end());
    }
  }
  return deferred(value, fmt::format("{} by {}", to_string(shape), to_string(strides)), std::move(stored));
}

}  // namespace

Value lazy_constant(const Type& type, LazyTensor::Recipe recipe) {
  return constant_of(std::make_shared<const LazyTensor>(type.dtype, type.shape, std::move(recipe)));
}

const StoredCodes* stored_codes(const Value& value) {
  if (!value.lazy()) return nullptr;
  const std::optional<StoredCodes>& stored = value.as<op::Constant>()->lazy->recipe().stored;
  return stored ? &*stored : nullptr;
}

Value made(const Value& value) { return value && value.lazy() ? constant(value.lazy()->made()) : value; }

Value folded_lazily(const Value& value) {
  if (!value.operand(0).lazy()) return {};
  if (is_reshape(value)) return constant_of(std::make_shared<const LazyTensor>(value.operand(0).lazy(), value.shape()));
  if (const auto* view = value.as<op::View>()) return deferred_transpose(value, *view);
  const bool stays_lazy = value.dtype() == DType::f32 || (is_half(value.dtype()) && !stored_codes(value.operand(0)));
  return value.is(ScalarOp::cast) && stays_lazy ? deferred_cast(value) : Value();
}

Value cast_keeping_codes(const Value& x, DType dtype) {
  if (stored_codes(x) == nullptr || !is_half(dtype) || x.dtype() == dtype) return cast(x, dtype);
  return deferred_cast({op::Map{ScalarOp::cast, dtype}, {x}});
}

}  // namespace anybatch
