#pragma once

#include <vector>

#include "base/resampling.hpp"

namespace anybatch {

/// A 16-bit image resized and placed as `resampling` says, on the host and in floats: a table of levels and a GPU's
/// resampler take only bytes. The taps are in Pillow's form, and count in the whole image. With `grey`, colours are
/// mixed first. The values are in the order of the tensor, and white is 255.
std::vector<float> resample_levels(const Resampling& resampling, bool grey);

}  // namespace anybatch
