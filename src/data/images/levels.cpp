#include "data/images/levels.hpp"

#include <algorithm>
#include <cmath>

#include "base/shape.hpp"
#include "data/images/resize.hpp"

namespace anybatch {
namespace {

constexpr double white = 65535;

/// Bicubic weights overshoot, so the result is clipped, as it is for 8-bit images.
template <class Level>
float blend(const Taps& taps, int64_t position, const Level& level_at) {
  const Taps::Run& run = taps.runs[position];
  double sum = 0;
  for (int k = 0; k < run.count; ++k) sum += 1.0 * taps.weights[run.weights_at + k] * level_at(run.first + k);
  return static_cast<float>(std::clamp(sum / (1 << tap_fraction_bits), 0.0, white));
}

}  // namespace

std::vector<float> resample_levels(const Resampling& resampling, bool grey) {
  const Image& image = resampling.image;
  const std::span<const std::uint16_t> levels = image.levels();
  const int red = image.format() == PixelFormat::bgr ? 2 : 0;
  const auto level_of = [&](int64_t y, int64_t x, int64_t channel) -> double {
    const std::uint16_t* pixel = &levels[(y * image.width() + x) * image.channels()];
    if (image.channels() == 1) return *pixel;
    if (grey) return 0.299 * pixel[red] + 0.587 * pixel[1] + 0.114 * pixel[2 - red];
    return pixel[resampling.reversed ? 2 - channel : channel];
  };

  const int64_t channels = resampling.levels.shape()[0];
  const int64_t area = int64_t{resampling.height} * resampling.width;
  const int64_t columns = std::ssize(resampling.across.runs);
  std::vector<float> values(channels * area, resampling.pad);
  std::vector<float> rows(image.height() * columns);
  for (int64_t c = 0; c < channels; ++c) {
    for (int64_t y = 0; y < image.height(); ++y) {
      for (int64_t x = 0; x < columns; ++x) {
        rows[y * columns + x] = blend(resampling.across, x, [&](int64_t at) { return level_of(y, at, c); });
      }
    }
    for (int64_t y = 0; y < std::ssize(resampling.down.runs); ++y) {
      for (int64_t x = 0; x < columns; ++x) {
        const int64_t pixel = (resampling.top + y) * resampling.width + resampling.left + x;
        values[resampling.channels_last ? pixel * channels + c : c * area + pixel] =
            blend(resampling.down, y, [&](int64_t at) { return rows[at * columns + x]; }) / 257;
      }
    }
  }
  return values;
}

}  // namespace anybatch
