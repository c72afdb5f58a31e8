#include "passes/fuse/loops.hpp"

#include <algorithm>

#include "graph/affine.hpp"
#include "passes/factors.hpp"

namespace anybatch::fusion {
namespace {

/// A row that is reduced and then written whole (a softmax, a norm) is one task, which finds it in cache each time. So
/// a long one is fused only if there are many.
constexpr int64_t longest_lone_row = 32768;
constexpr int64_t many_rows = 16;
/// A column must stay in cache with those beside it.
constexpr int64_t longest_fused_column = 1024;

/// `value`, and the unstored values that `goes_on(user, operand)` leads to from it, nearest first.
template <class Test>
std::vector<Value> values_under(const Value& value, const Storage& storage, Test goes_on) {
  std::vector<Value> found{value};
  ValueSet seen;
  for (std::size_t i = 0; i < found.size(); ++i) {
    const Value user = found[i];
    for (const Value& operand : user.operands()) {
      if (!storage.is_stored(operand) && goes_on(user, operand) && seen.insert(operand).second)
        found.push_back(operand);
    }
  }
  return found;
}

Value nearest_reduction(const Value& value, const Storage& storage) {
  const auto is_reduction = [](const Value& x) { return x.as<op::Reduce>() != nullptr; };
  const std::vector<Value> values =
      values_under(value, storage, [&](const Value& user, const Value&) { return !is_reduction(user); });
  const auto found = std::ranges::find_if(values, is_reduction);
  return found != values.end() ? *found : Value();
}

/// Whether a kernel for `value` would reduce terms that it computes, as for a variance or a softmax.
bool takes_statistics(const Value& value, const Storage& storage) {
  const auto always = [](const Value& /*user*/, const Value& /*operand*/) { return true; };
  return std::ranges::any_of(values_under(value, storage, always), [&](const Value& x) {
    return x.as<op::Reduce>() != nullptr && !storage.is_stored(x.operand(0)) && !is_free(x.operand(0));
  });
}

/// The value's shape, split to suit all that is computed element for element with it.
Sizes finest_shape(const Value& value, const Storage& storage) {
  const auto keeps_position = [](const Value& user, const Value& operand) {
    return is_reshape(user) || (user.as<op::Map>() != nullptr && identical(user.size(), operand.size()));
  };
  Sizes shape = value.shape();
  for (const Value& other : values_under(value, storage, keeps_position)) {
    if (is_reshape(other) || identical(other.shape(), shape)) continue;
    if (const auto factors = factors_of(shape, other.shape())) shape = flattened(*factors);
  }
  return shape;
}

/// Counts through a value as if it had `shape`, which splits its axes. The loops for `inner_axes` come last.
std::optional<Loops> loops_over(const Value& value, const Sizes& shape, const Axes& inner_axes) {
  const std::optional<std::vector<Sizes>> factors = factors_of(value.shape(), shape);
  if (!factors || !identical(flattened(*factors), shape)) return std::nullopt;
  Loops loops{.sizes = {1}, .inner = static_cast<int>(inner_axes.size())};
  Axes loop_of_axis(shape.size());
  for (const bool inner : {false, true}) {
    for (int axis = 0; axis < std::ssize(shape); ++axis) {
      if (inner != (std::ranges::count(inner_axes, axis) > 0)) continue;
      loop_of_axis[axis] = static_cast<int>(loops.sizes.size());
      loops.sizes.push_back(shape[axis]);
    }
  }
  loops.at = NestWriter(loops.sizes, loops.inner).counting(shape, loop_of_axis);
  const std::vector<Affine> fine = std::exchange(loops.at.coordinates, std::vector<Affine>()).value();
  auto next = fine.begin();
  for (const Sizes& of_axis : *factors) {
    const std::vector<Affine> digits(next, next + std::ssize(of_axis));
    next += std::ssize(of_axis);
    loops.at.coordinates->push_back(position_in(dense_view(of_axis), digits, loops.sizes.size()));
  }
  return loops;
}

/// For a value that has an element for each term of a reduction: loops that reduce a row and then write it.
std::optional<Loops> row_loops(const Value& value, const Sizes& shape, const Value& reduction, const Storage& storage) {
  const op::Reduce& op = *reduction.as<op::Reduce>();
  const Sizes& terms = reduction.operand(0).shape();
  const auto factors = identical(element_count(terms), value.size()) ? factors_of(terms, shape) : std::nullopt;
  if (!factors) return std::nullopt;
  Axes inner;
  for (int axis = 0, fine = 0; axis < std::ssize(terms); fine += static_cast<int>(factors->at(axis++).size())) {
    if (std::ranges::count(op.axes, axis) == 0 || terms[axis] == 1) continue;
    if (factors->at(axis).size() != 1) return std::nullopt;
    inner.push_back(fine);
  }
  const Size length = element_count(select_axes(terms, op.axes));
  const bool is_row = identical(length, element_count(Sizes(terms.begin() + op.axes.front(), terms.end())));
  const bool are_few = tends_to_exceed(many_rows, reduction.size());
  if (is_row ? are_few && length > longest_lone_row : tends_to_exceed(length, longest_fused_column))
    return std::nullopt;
  // A gate that follows from a plain pool is left apart, since it can join the load of the next convolution.
  if (!is_row && !takes_statistics(value, storage)) return std::nullopt;
  return loops_over(value, flattened(*factors), inner);
}

/// For a transpose of such a value: the loops of its operand.
std::optional<Loops> transposed_row_loops(const Value& value, const Value& reduction, const Storage& storage) {
  const auto* view = value.as<op::View>();
  if (view == nullptr || !identical(value.size(), value.operand(0).size())) return std::nullopt;
  const std::optional<op::View> inverse = inverse_of(*view);
  std::optional<Loops> loops = inverse ? row_loops(value.operand(0), inverse->shape, reduction, storage) : std::nullopt;
  const auto position = loops ? through(*inverse, loops->at.position, loops->sizes) : std::nullopt;
  auto coordinates = position ? coordinates_of(*position, value.shape(), loops->sizes) : std::nullopt;
  if (!coordinates) return std::nullopt;
  loops->at = {*position, std::move(coordinates)};
  return loops;
}

}  // namespace

bool is_elementwise_from_buffers(const Value& value, const Storage& storage) {
  const auto is_whole = [](const Value& user, const Value& operand) { return identical(user.size(), operand.size()); };
  return std::ranges::all_of(values_under(value, storage, is_whole),
                             [](const Value& x) { return is_reshape(x) || x.as<op::Map>() != nullptr; });
}

Loops plain_loops(const Value& value) {
  const Sizes sizes = value.rank() > 0 ? value.shape() : Sizes{1};
  return {sizes, 0, NestWriter(sizes, 0).counting(value.shape(), axis_range(0, value.rank()))};
}

Loops loops_for(const Value& value, const Storage& storage) {
  const Value reduction = nearest_reduction(value, storage);
  const Sizes finest = finest_shape(value, storage);
  const bool has_element_for_each_result = reduction && identical(reduction.size(), value.size());
  if (reduction && !has_element_for_each_result) {
    std::optional<Loops> rows = transposed_row_loops(value, reduction, storage);
    if (!rows) rows = row_loops(value, finest, reduction, storage);
    if (!rows) rows = row_loops(value, value.shape(), reduction, storage);
    if (rows) return *rows;
  }

  const std::optional<Loops> split = identical(finest, value.shape()) ? std::nullopt : loops_over(value, finest, {});
  Loops loops = split ? *split : plain_loops(value);
  if (!has_element_for_each_result) return loops;
  for (const Size size : reduced_sizes(*reduction.as<op::Reduce>(), reduction.operand(0).shape())) {
    loops.sizes.push_back(size);
    ++loops.inner;
    loops.at.position.strides.emplace_back(0);
    for (Affine& coordinate : *loops.at.coordinates) coordinate.strides.emplace_back(0);
  }
  return loops;
}

}  // namespace anybatch::fusion
