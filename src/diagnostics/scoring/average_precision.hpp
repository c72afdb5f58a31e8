#pragma once

#include <array>
#include <span>
#include <vector>

#include "diagnostics/scoring/estimate.hpp"

namespace anybatch::scoring {

/// Left, top, width and height.
using Rectangle = std::array<double, 4>;

struct TrueBox {
  Rectangle box{};
  std::int64_t category = 0;
  bool is_crowd = false;  ///< Whatever is found within it counts neither way.
};

struct FoundBox {
  Rectangle box{};
  std::int64_t category = 0;
  float score = 0;
};

struct ScoredImage {
  std::span<const TrueBox> truth;
  std::vector<FoundBox> found;  ///< The best first.
};

struct AveragePrecision {
  Estimate ap;  ///< The mean over the overlaps from 0.5 to 0.95.
  Estimate ap50;
};

/// As COCO defines it for boxes of all sizes, with 100 of a category for an image. Of equal scores, that of the earlier
/// image comes first. The intervals are from resampling the images. There must be a true box that is no crowd.
AveragePrecision average_precision(std::span<const ScoredImage> images);

/// The intersection over the union or, for a crowd, over `found`.
double overlap(const Rectangle& found, const Rectangle& truth, bool is_crowd = false);

}  // namespace anybatch::scoring
