#include "interpreter/bilinear.hpp"

#include <algorithm>
#include <span>
#include <vector>

#include "base/system/threads.hpp"

namespace anybatch {
namespace {

/// Two inputs, by their offsets, and their weights.
struct Pair {
  int64_t low, high;
  float low_weight, high_weight;

  float blend(const float* from) const { return from[low] * low_weight + from[high] * high_weight; }
};

std::vector<Pair> pairs_of(const BilinearTaps& taps, int64_t stride) {
  const std::span at = taps.positions.values<int64_t>();
  const std::span weights = taps.weights.values<float>();
  std::vector<Pair> pairs(at.size() / 2);
  for (std::size_t i = 0, j = pairs.size(); i < pairs.size(); ++i, ++j) {
    pairs[i] = {at[i] * stride, at[j] * stride, weights[i], weights[j]};
  }
  return pairs;
}

}  // namespace

Tensor bilinear(const Tensor& x, int axis, const BilinearTaps& down, const BilinearTaps& across, const Shape& shape) {
  constexpr int64_t results_per_task = 32'000;
  const int64_t planes = element_count(Shape(x.shape().begin(), x.shape().begin() + axis));
  const int64_t inner = element_count(Shape(x.shape().begin() + axis + 2, x.shape().end()));
  const std::vector<Pair> lines = pairs_of(down, x.shape()[axis + 1] * inner);
  const std::vector<Pair> columns = pairs_of(across, inner);
  Tensor result(DType::f32, shape);
  const int64_t per_task = ceil_div(results_per_task, result.size() / planes);
  parallel_for(ceil_div(planes, per_task), [&](int64_t task) {
    float* to = &result.mutable_values<float>()[task * per_task * (result.size() / planes)];
    for (int64_t plane = task * per_task; plane < std::min((task + 1) * per_task, planes); ++plane) {
      const float* from = &x.values<float>()[plane * (x.size() / planes)];
      for (const Pair line : lines) {
        const auto pixel = [&](const Pair& column, const float* corner) {
          return line.blend(corner + column.low) * column.low_weight +
                 line.blend(corner + column.high) * column.high_weight;
        };
        if (inner == 1) {
          for (const Pair& column : columns) *to++ = pixel(column, from);
          continue;
        }
        for (const Pair column : columns) {
          for (int64_t i = 0; i < inner; ++i) *to++ = pixel(column, from + i);
        }
      }
    }
  });
  return result;
}

}  // namespace anybatch
