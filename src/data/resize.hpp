#pragma once

#include "anybatch/image.hpp"
#include "data/preprocess.hpp"

namespace anybatch {

/// The pixels from (left, top) on, `extent` of them.
struct Region {
  int left = 0;
  int top = 0;
  Extent extent;
};

/// The part `kept` of `image` as it would be at size `resized`. The rest is never computed.
Image resize(const Image& image, Extent resized, const Region& kept, Filter filter);

/// By the ITU-R 601 weights, as Pillow and OpenCV do it.
Image to_grey(const Image& image);

}  // namespace anybatch
