#include "calibration/statistics/rows.hpp"

namespace anybatch::quant {

Rows::Rows(std::span<const float> values, const Shape& shape, int axis) : values_(values) {
  const int64_t at = axis < 0 ? axis + std::ssize(shape) : axis;
  if (at < 0 || at >= std::ssize(shape)) return;
  width_ = shape[at];
  stride_ = element_count({shape.begin() + at + 1, shape.end()});
}

void Rows::read(int64_t index, std::span<float> row) const {
  const int64_t first = index / stride_ * stride_ * width_ + index % stride_;
  for (int64_t k = 0; k < width_; ++k) row[k] = values_[first + k * stride_];
}

}  // namespace anybatch::quant
