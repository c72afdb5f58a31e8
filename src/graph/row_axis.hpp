#pragma once

#include <optional>

#include "graph/graph.hpp"

namespace anybatch {

/// Where the rows of a tensor lie: its element number p belongs to row p / stride % count. That may be a whole axis,
/// or one that is folded into another, as the batch is in [batch * heads, length].
struct RowAxis {
  int64_t count = 1;
  int64_t stride = 1;

  /// An axis of a shape, along which `run` positions in turn belong to each row.
  struct Place {
    int axis = 0;
    int64_t run = 1;

    bool operator==(const Place&) const = default;
  };

  static RowAxis at(const Shape& shape, Place place, int64_t count);
  /// Nothing if no one axis holds all rows.
  std::optional<Place> place_in(const Shape& shape) const;

  /// The number in the tensor of the first row's element number `own`, and the reverse.
  int64_t in_tensor(int64_t own) const { return own / stride * stride * count + own % stride; }
  int64_t in_row(int64_t element) const { return element / (stride * count) * stride + element % stride; }

  /// The rows of a view, if it shows the same elements of each row and keeps the rows in their order.
  std::optional<RowAxis> through(const op::View& view) const;

  Tensor first_row(const Tensor& tensor) const;
  /// By how much each row of a tensor exceeds the one before, if always by the same. Only indices may by more than 0.
  std::optional<int64_t> step_of(const Tensor& tensor) const;
};

/// Where the result of an operator has one axis of one operand.
struct AxisFate {
  enum class Kind : std::uint8_t {
    carried,  ///< To `axis`: each position there reads this position alone.
    mixed,    ///< An element of the result reads several positions.
    moved,    ///< Positions shift or are picked, so the operator alone does not tell.
  };
  Kind kind = Kind::carried;
  int axis = 0;
};

/// For every operator but a view.
AxisFate fate_of(const Value& value, int operand, int axis);

}  // namespace anybatch
