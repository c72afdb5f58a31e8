#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <variant>

#include "base/resampling.hpp"

namespace anybatch {

struct Extent {
  int height = 0;
  int width = 0;
  bool operator==(const Extent&) const = default;
};

/// How an image is brought to the model's size.
enum class Fit : std::uint8_t { stretch, crop, letterbox };
/// `bilinear` and `bicubic` are Pillow's, which average when they shrink; `linear` is OpenCV's, which does not.
enum class Filter : std::uint8_t { bilinear, bicubic, linear };
enum class Anchor : std::uint8_t { center, top_left };
enum class ImageLayout : std::uint8_t { nchw, nhwc };

/// The `preprocess` option: how an image becomes a tensor. What is unset is read from the model's input.
struct Preprocess {
  std::optional<Extent> size;
  Fit fit = Fit::stretch;
  std::optional<int> resize;  ///< With `crop`: the short side before cropping. Overrides `crop_fraction`.
  float crop_fraction = 1;    ///< With `crop`: the share of the short side that is kept.
  Anchor anchor = Anchor::center;
  std::uint8_t pad = 114;
  Filter filter = Filter::bilinear;
  std::optional<PixelFormat> color;
  std::optional<ImageLayout> layout;
  /// A channel's value is (byte * scale - mean) / std.
  float scale = 1;
  std::array<float, 3> mean = {0, 0, 0};
  std::array<float, 3> std = {1, 1, 1};

  bool operator==(const Preprocess&) const = default;
};

/// Reads a preset and settings, such as "imagenet,size=288,bgr" or "mean=0.5,0.5,0.5 std=0.5". Throws `bad_option`.
Preprocess parse_preprocess(std::string_view text);
/// Settings that `parse_preprocess` reads back to the same value, with no preset among them.
std::string to_string(const Preprocess& settings);

/// Where an image lies in its tensor: a point (x, y) of the image is at (x * scale_x + left, y * scale_y + top).
struct Placement {
  Extent image;
  Extent tensor;
  Extent resized;
  int left = 0;  ///< Negative where the image is cropped.
  int top = 0;

  double scale_x() const { return static_cast<double>(resized.width) / image.width; }
  double scale_y() const { return static_cast<double>(resized.height) / image.height; }
};

/// One sample, without a batch axis, or what a Resampler makes it from.
using Prepared = std::variant<Tensor, Resampling>;

/// Says how images become samples of one input. Immutable, so threads may share it.
class Preprocessor {
 public:
  /// `sample` is the input's shape without its batch axis, with -1 for a free size. Throws if no image can fill it, or
  /// if it contradicts the settings.
  Preprocessor(const Preprocess& settings, DType dtype, Shape sample);

  /// `image` is not a deferred one.
  Placement place(const Image& image) const;
  Prepared prepare(const Image& given) const;

 private:
  /// `values` count in bytes, and are in the order of a sample of this `shape`.
  Tensor normalised(std::span<const float> values, const Shape& shape) const;

  Preprocess settings_;
  Shape sample_;         ///< Only the height and the width can still be free.
  int height_axis_ = 0;  ///< The width follows it.
  int channels_ = 1;
  bool channels_last_ = false;
  Tensor levels_;  ///< What each byte becomes in each channel, in the input's type.
};

}  // namespace anybatch
