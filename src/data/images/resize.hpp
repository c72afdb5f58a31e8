#pragma once

#include "base/resampling.hpp"
#include "data/images/preprocess.hpp"

namespace anybatch {

/// The fraction bits of Pillow's fixed-point filter weights.
constexpr int tap_fraction_bits = 22;

/// Pillow's filter taps for `count` output positions from `first` on, of an axis resized from `from_size` to `to_size`.
Taps pillow_taps(int from_size, int to_size, int first, int count, Filter filter);
/// The same for Filter::linear, in OpenCV's form.
Taps opencv_taps(int from_size, int to_size, int first, int count);

/// Crops `image` to the pixels that the taps read, and makes the taps relative to the crop.
Image crop_to_taps(const Image& image, Taps& across, Taps& down);

/// The Resampler of the host.
std::vector<Tensor> resample(std::span<const Resampling> resamplings);

/// A tensor for each of `count` images. Threads ask for the images, and hand small ones to `resampler` several at a
/// time, since each call to a GPU takes as long as decoding one.
std::vector<Tensor> resample_in_parallel(std::int64_t count, const std::function<Prepared(std::int64_t)>& nth,
                                         const Resampler& resampler);

/// By the ITU-R 601 weights, as Pillow and OpenCV do it.
Image to_grey(const Image& image);

}  // namespace anybatch
