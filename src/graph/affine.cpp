#include "graph/affine.hpp"

#include <algorithm>
#include <utility>

namespace anybatch {

op::View with_fewest_axes(const op::View& view) {
  op::View joined{.offset = view.offset};
  for (std::size_t axis = 0; axis < view.shape.size(); ++axis) {
    const Size size = view.shape[axis];
    if (size == 1) continue;
    if (!joined.shape.empty() && identical(joined.strides.back(), size * view.strides[axis])) {
      joined.shape.back() *= size;
      joined.strides.back() = view.strides[axis];
    } else {
      joined.shape.push_back(size);
      joined.strides.push_back(view.strides[axis]);
    }
  }
  return joined;
}

op::View dense_view(const Sizes& shape) { return {shape, dense_strides(shape)}; }

bool is_dense(const op::View& view) {
  const op::View joined = with_fewest_axes(view);
  return identical(view.offset, 0) && (joined.strides.empty() || identical(joined.strides, {1}));
}

op::View broadcast_view(const Sizes& from, const Sizes& to) {
  op::View view{to, dense_strides(from)};
  for (std::size_t axis = 0; axis < from.size(); ++axis) {
    if (from[axis] == 1) view.strides[axis] = 0;
  }
  return view;
}

std::optional<op::View> inverse_of(const op::View& view) {
  Axes order = axis_range(0, static_cast<int>(view.shape.size()));
  std::ranges::stable_sort(order, std::greater{}, [&](int axis) { return view.strides[axis]; });
  const Sizes shape = select_axes(view.shape, order);
  if (!is_dense({shape, select_axes(view.strides, order), view.offset})) return std::nullopt;
  return op::View{shape, select_axes(dense_strides(view.shape), order)};
}

Affine position_in(const op::View& view, const std::vector<Affine>& coordinates, std::size_t loop_count) {
  Affine position{view.offset, Sizes(loop_count, 0)};
  for (std::size_t axis = 0; axis < coordinates.size(); ++axis) {
    position.offset += coordinates[axis].offset * view.strides[axis];
    for (std::size_t loop = 0; loop < loop_count; ++loop) {
      position.strides[loop] += coordinates[axis].strides[loop] * view.strides[axis];
    }
  }
  return position;
}

std::optional<std::vector<Affine>> coordinates_of(const Affine& position, const Sizes& shape, const Sizes& loops) {
  // Starting from the lowest position makes every stride positive. The start and the strides are then split into
  // mixed-radix digits of `shape`. A coordinate is affine if its digits' largest sum stays below the axis's size.
  Size corner = position.offset;
  Sizes steps(loops.size(), 0);
  for (std::size_t loop = 0; loop < loops.size(); ++loop) {
    if (loops[loop] > 1) steps[loop] = abs(position.strides[loop]);
    if (position.strides[loop] < 0) corner -= (loops[loop] - 1) * steps[loop];
  }
  if (corner < 0) return std::nullopt;

  std::vector<Affine> coordinates(shape.size());
  for (std::size_t axis = shape.size(); axis-- > 0;) {
    const auto take_digit = [&](Size& number) {
      if (axis == 0) return number;
      const Size whole = std::exchange(number, formal_quotient(number, shape[axis]));
      return whole - number * shape[axis];
    };
    Affine& coordinate = coordinates[axis];
    Size highest = coordinate.offset = take_digit(corner);
    for (std::size_t loop = 0; loop < loops.size(); ++loop) {
      const Size digit = take_digit(steps[loop]);
      const bool backwards = position.strides[loop] < 0;
      highest += (loops[loop] - 1) * digit;
      if (backwards) coordinate.offset += (loops[loop] - 1) * digit;
      coordinate.strides.push_back(backwards ? -digit : digit);
    }
    if (axis > 0 && highest >= shape[axis]) return std::nullopt;
  }
  return coordinates;
}

std::optional<Affine> through(const op::View& view, const Affine& position, const Sizes& loops) {
  const op::View joined = with_fewest_axes(view);
  if (joined.shape.size() == 1) return position_in(joined, {position}, loops.size());
  const auto coordinates = coordinates_of(position, joined.shape, loops);
  if (!coordinates) return std::nullopt;
  return position_in(joined, *coordinates, loops.size());
}

}  // namespace anybatch
