#include "calibration/statistics/outliers.hpp"

#include <algorithm>
#include <cmath>

#include "base/dtype.hpp"

namespace anybatch::quant {
namespace {

/// Reading all of a picture would take about as long as running it on a GPU, so only some cache lines are read.
/// cuda/kernels/report.cuh reads the same ones.
constexpr int64_t run_length = 16;
constexpr int64_t most_runs = 128;

/// A sample is `size` values, in stretches of `stretch` that start `pitch` apart.
struct Layout {
  int64_t size = 0;
  int64_t stretch = 0;
  int64_t pitch = 0;
};

template <class T>
int64_t count_beyond(float lowest, float highest, std::span<const T> values) {
  int count = 0;
  for (const T value : values) {
    float x = 0;
    if constexpr (std::is_arithmetic_v<T>) {
      x = static_cast<float>(value);
    } else {
      x = to_float(value);
    }
    count += (x < lowest || x > highest) && std::isfinite(x) ? 1 : 0;
  }
  return count;
}

template <class T>
bool lies_beyond(float lowest, float highest, std::span<const T> values, const Layout& layout) {
  const int64_t all_runs = ceil_div(layout.size, run_length);
  const int64_t runs = std::min(all_runs, most_runs);
  const int64_t apart = all_runs / runs;
  int64_t read = 0;
  int64_t beyond = 0;
  for (int64_t run = 0; run < runs; ++run) {
    // Evenly spaced runs could all fall in one column of a picture, such as its padding.
    int64_t at = (run * all_runs / runs + run * run % apart) * run_length;
    for (const int64_t end = std::min(at + run_length, layout.size); at < end;) {
      const int64_t count = std::min(end - at, layout.stretch - at % layout.stretch);
      beyond += count_beyond(lowest, highest,
                             values.subspan(at / layout.stretch * layout.pitch + at % layout.stretch, count));
      read += count;
      at += count;
    }
  }
  return 100 * beyond > read;
}

}  // namespace

bool lies_beyond(float lowest, float highest, const TensorView& tensor, std::optional<int> axis, int64_t index) {
  if (tensor.size() == 0) return false;
  const Shape& shape = tensor.shape();
  const int64_t samples = axis ? shape[*axis] : 1;
  const int64_t stretch = axis ? element_count({shape.begin() + *axis + 1, shape.end()}) : tensor.size();
  return visit_dtype(tensor.dtype(), [&]<class T>(std::type_identity<T>) {
    const std::span<const T> values = tensor.values<T>().subspan(axis ? index * stretch : 0);
    return lies_beyond(lowest, highest, values, {tensor.size() / samples, stretch, samples * stretch});
  });
}

}  // namespace anybatch::quant
