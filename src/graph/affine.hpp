#pragma once

#include <optional>
#include <vector>

#include "graph/loop_nest.hpp"

// Data movement as affine index arithmetic, which is what lets it fuse. `loops` gives the trip count of each loop.
namespace anybatch {

/// The same elements in the same order, with neighbouring axes joined wherever their strides allow.
op::View with_fewest_axes(const op::View& view);
/// All of a tensor, in order.
op::View dense_view(const Sizes& shape);
/// Whether the view steps through consecutive elements from the first.
bool is_dense(const op::View& view);
/// A tensor of shape `from` repeated along its axes of size 1 to fill `to`.
op::View broadcast_view(const Sizes& from, const Sizes& to);

/// If `view` only permutes the axes of a tensor, the view that undoes it.
std::optional<op::View> inverse_of(const op::View& view);

/// The position in the viewed tensor of the element that has these coordinates in the view.
Affine position_in(const op::View& view, const std::vector<Affine>& coordinates, std::size_t loop_count);

/// The coordinates of element number `position` of a tensor, if they are affine too. They are not where one of them
/// would carry into the next.
std::optional<std::vector<Affine>> coordinates_of(const Affine& position, const Sizes& shape, const Sizes& loops);

/// The position in the viewed tensor of element number `position` of the view, if that is affine.
std::optional<Affine> through(const op::View& view, const Affine& position, const Sizes& loops);

}  // namespace anybatch
