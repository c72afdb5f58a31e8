#pragma once

#include <span>

#include "base/shape.hpp"

namespace anybatch::quant {

/// One sample of a tensor, as rows along one of its axes: the scores of a position, or the four numbers of a box.
class Rows {
 public:
  /// A negative axis counts from the end. Along an axis that `shape` lacks, each value is a row.
  Rows(std::span<const float> values, const Shape& shape, int axis);

  std::span<const float> values() const { return values_; }
  int64_t width() const { return width_; }
  int64_t count() const { return width_ == 0 ? 0 : std::ssize(values_) / width_; }
  /// Where along the axis the value at `index` lies.
  int64_t column_of(int64_t index) const { return index / stride_ % width_; }
  /// Copies one row into `row`, which has its width.
  void read(int64_t index, std::span<float> row) const;

 private:
  std::span<const float> values_;
  int64_t width_ = 1;
  int64_t stride_ = 1;
};

}  // namespace anybatch::quant
