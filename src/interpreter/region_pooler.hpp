#pragma once

#include <array>
#include <span>
#include <utility>
#include <vector>

#include "anybatch/tensor.hpp"
#include "base/shape.hpp"

namespace anybatch {

/// The RoiAlign kernel, for one region at a time.
class RegionPooler {
 public:
  struct Settings {
    std::array<int64_t, 2> bins;  ///< The output's height and width.
    int64_t ratio;                ///< Sample points along each axis of a bin. 0: one for each pixel that it covers.
    float scale;                  ///< From a box's coordinates to pixels.
    bool takes_max;
    bool centred;  ///< Whether pixel centres lie at half-integer coordinates.
  };

  /// `image` is f32 [images, height, width, channels].
  RegionPooler(Tensor image, const Settings& settings) : image_(std::move(image)), settings_(settings) {}

  /// Fills `result` [height, width, channels] for the box x1, y1, x2, y2.
  void pool(int64_t image, std::span<const float> box, std::span<float> result) const;

 private:
  struct Neighbours {
    std::array<int64_t, 2> position{};
    std::array<float, 2> weight{};
  };

  /// The sample points of all the bins along one axis.
  std::vector<Neighbours> samples(int axis, float from, float to) const;
  void add(int64_t image, const Neighbours& y, const Neighbours& x, std::span<float> bin) const;

  Tensor image_;
  std::span<const float> pixels_ = image_.values<float>();
  Settings settings_;
};

}  // namespace anybatch
