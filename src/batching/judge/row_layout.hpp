#pragma once

#include <optional>
#include <span>
#include <vector>

#include "base/shape.hpp"

namespace anybatch::engine {

/// One way in which the output of a batch may be composed of the outputs of its rows.
struct RowLayout {
  enum class Kind : std::uint8_t {
    joined,      ///< One position along `axis` for each row. Ragged rows are padded to the largest.
    end_to_end,  ///< The rows' outputs, concatenated along `axis`.
    stacked,     ///< Along a new axis 0, which one row lacks.
    common,      ///< All rows and the batch give the same.
  };
  Kind kind = Kind::common;
  int axis = 0;

  /// Whether `rows`, composed in this layout, equal `batch` up to rounding.
  bool fits(const Tensor& batch, std::span<const Tensor> rows) const;
  /// What the first of `count` equal rows gave, if the batch has this layout.
  std::optional<Tensor> first_row(const Tensor& batch, int64_t count) const;
};

/// Part `index` of `count` equal parts along `axis`.
Tensor part(const Tensor& tensor, int axis, int64_t index, int64_t count);
/// Whether they have one shape and are equal up to rounding.
bool close(const Tensor& got, const Tensor& own);

}  // namespace anybatch::engine
