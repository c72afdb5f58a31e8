#pragma once

#include <functional>
#include <vector>

#include "anybatch/image.hpp"
#include "anybatch/tensor.hpp"

namespace anybatch {

/// For each position of a resized image along one axis, the source pixels that make it and their weights.
struct Taps {
  struct Run {
    std::int32_t first;
    std::int32_t count;
    std::int32_t weights_at;
  };
  std::vector<Run> runs;
  std::vector<std::int32_t> weights;
};

/// How one image becomes a tensor. It is all in integers and tables, so the host and a GPU arrive at the same bits.
///
/// Rows are resampled and then columns are, in the fixed point of Pillow or of OpenCV, so that a model sees the very
/// bytes that it was trained on.
struct Resampling {
  Image image;  ///< Only the pixels that are read.
  Taps across;
  Taps down;
  /// Each run then has two weights in 11 bits, for its first and its last pixel. Pillow has one in 22 for each pixel.
  bool like_opencv = false;

  Shape shape;  ///< Of the tensor.
  int height = 0;
  int width = 0;
  int top = 0;  ///< Where the resized pixels begin. The others are `pad`.
  int left = 0;
  std::uint8_t pad = 0;
  bool channels_last = false;
  bool reversed = false;  ///< The tensor has red and blue the other way round.
  Tensor levels;          ///< [channels, 256]: what each byte becomes.
};

using Resampler = std::function<std::vector<Tensor>(std::span<const Resampling>)>;

}  // namespace anybatch
