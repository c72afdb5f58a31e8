#pragma once

#include <span>
#include <vector>

#include "base/shape.hpp"

namespace anybatch {

/// A filter's weights in units of `scale`, each as the `nearest` code. Each passes a part of its error on to the next
/// taps of its channel, whose pixels are alike by `smoothness`, so that the errors cancel in the result. This is GPTQ
/// for such a covariance.
template <class Code, class Nearest>
void round_filter(std::span<const float> filter, const Shape& shape, float scale, float smoothness,
                  std::span<Code> rounded, const Nearest& nearest) {
  const int64_t channels = shape[3];
  if (std::ssize(filter) == channels) {
    for (int64_t c = 0; c < channels; ++c) rounded[c] = nearest(filter[c] / scale);
    return;
  }
  const int64_t row = (shape[2] + 1) * channels;
  std::vector<float> errors((shape[1] + 1) * row);  // With a border of zeros above and to the left.
  for (int64_t tap = 0; tap < shape[1] * shape[2]; ++tap) {
    const int64_t first = (tap / shape[2] + 1) * row + (tap % shape[2] + 1) * channels;
    for (int64_t c = 0; c < channels; ++c) {
      const int64_t at = first + c;
      const float passed = errors[at - channels] + errors[at - row] - smoothness * errors[at - row - channels];
      const float wanted = filter[tap * channels + c] / scale + smoothness * passed;
      const Code code = rounded[tap * channels + c] = nearest(wanted);
      errors[at] = wanted - static_cast<float>(code);
    }
  }
}

}  // namespace anybatch
