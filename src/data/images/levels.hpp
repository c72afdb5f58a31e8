#pragma once

#include <vector>

#include "base/resampling.hpp"

namespace anybatch {

/// Resizes and places a 16-bit image as `resampling` says. It runs on the host in floats, since the lookup table and
/// the GPU's resampler take only bytes. The taps are in Pillow's form and index the whole image. With `grey`, colours
/// are mixed first. The result is in the tensor's layout, and white is 255.
std::vector<float> resample_levels(const Resampling& resampling, bool grey);

}  // namespace anybatch
