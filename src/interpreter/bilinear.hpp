#pragma once

#include "anybatch/tensor.hpp"
#include "base/shape.hpp"

namespace anybatch {

/// The two inputs that each output blends along one axis: i64 positions and f32 weights, both [2, outputs].
struct BilinearTaps {
  Tensor positions;
  Tensor weights;
};

/// Resizes f32 `x` to `shape` along `axis` and the next, in one pass. Converters write TensorFlow's CropAndResize as a
/// loop with a Resize for each box, so host steps spend their time here.
Tensor bilinear(const Tensor& x, int axis, const BilinearTaps& down, const BilinearTaps& across, const Shape& shape);

}  // namespace anybatch
