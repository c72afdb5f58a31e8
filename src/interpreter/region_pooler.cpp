#include "interpreter/region_pooler.hpp"

#include <algorithm>
#include <cmath>

#include "base/error.hpp"

namespace anybatch {

void RegionPooler::pool(int64_t image, std::span<const float> box, std::span<float> result) const {
  const std::vector<Neighbours> ys = samples(0, box[1], box[3]);
  const std::vector<Neighbours> xs = samples(1, box[0], box[2]);
  const int64_t down = std::ssize(ys) / settings_.bins[0];
  const int64_t across = std::ssize(xs) / settings_.bins[1];
  const int64_t channels = image_.shape()[3];
  std::ranges::fill(result, settings_.takes_max && down * across > 0 ? -INFINITY : 0);
  for (int64_t i = 0; i < std::ssize(ys); ++i) {
    for (int64_t j = 0; j < std::ssize(xs); ++j) {
      add(image, ys[i], xs[j], result.subspan((i / down * settings_.bins[1] + j / across) * channels, channels));
    }
  }
  if (settings_.takes_max) return;
  for (float& total : result) total /= static_cast<float>(std::max<int64_t>(down * across, 1));
}

std::vector<RegionPooler::Neighbours> RegionPooler::samples(int axis, float from, float to) const {
  constexpr float max_samples = 1 << 14;
  const auto size = static_cast<float>(image_.shape()[1 + axis]);
  const float shift = settings_.centred ? 0.5F : 0;
  const float start = from * settings_.scale - shift;
  const float length =
      settings_.centred ? to * settings_.scale - shift - start : std::max(to * settings_.scale - start, 1.0F);
  const float bin = length / static_cast<float>(settings_.bins.at(axis));
  const float wanted = settings_.ratio > 0 ? static_cast<float>(settings_.ratio) : std::ceil(bin);
  if (wanted * static_cast<float>(settings_.bins.at(axis)) > max_samples) {
    throw Error(ErrorKind::unsupported,
                fmt::format("a region passes the limit of {} samples along an axis", max_samples));
  }
  const int64_t count = wanted > 0 ? static_cast<int64_t>(wanted) : 0;
  std::vector<Neighbours> points(settings_.bins.at(axis) * count);
  for (int64_t i = 0; i < std::ssize(points); ++i) {
    const int64_t bins_before = i / count;
    const float at =
        start + static_cast<float>(bins_before) * bin + (static_cast<float>(i % count) + 0.5F) * bin / wanted;
    if (std::isnan(at) || at < -1 || at > size) continue;
    const float inside = std::clamp(at, 0.0F, size - 1);
    const auto low = static_cast<int64_t>(inside);
    const float fraction = inside - static_cast<float>(low);
    points[i] = {{low, std::min(low + 1, image_.shape()[1 + axis] - 1)}, {1 - fraction, fraction}};
  }
  return points;
}

void RegionPooler::add(int64_t image, const Neighbours& y, const Neighbours& x, std::span<float> bin) const {
  const Shape& shape = image_.shape();
  for (const int i : {0, 1}) {
    for (const int j : {0, 1}) {
      const float weight = y.weight.at(i) * x.weight.at(j);
      const auto pixel =
          pixels_.subspan(((image * shape[1] + y.position.at(i)) * shape[2] + x.position.at(j)) * shape[3]);
      if (settings_.takes_max) {  // ONNX takes the largest of the weighted corners, not of their sums.
        for (std::size_t c = 0; c < bin.size(); ++c) bin[c] = std::max(bin[c], weight * pixel[c]);
      } else {
        for (std::size_t c = 0; c < bin.size(); ++c) bin[c] += weight * pixel[c];
      }
    }
  }
}

}  // namespace anybatch
