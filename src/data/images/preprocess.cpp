#include "data/images/preprocess.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/dtype.hpp"
#include "base/error.hpp"
#include "base/shape.hpp"
#include "data/convert.hpp"
#include "data/images/levels.hpp"
#include "data/images/resize.hpp"

namespace anybatch {
namespace {

constexpr int usual_crop_size = 224;
constexpr int usual_letterbox_size = 640;

bool is_channel_count(int64_t size) { return size == 1 || size == 3; }

Error unfit(const Shape& sample, std::string_view problem, std::string hint) {
  return {ErrorKind::bad_option, fmt::format("its samples have shape {}, {}", to_string(sample), problem),
          std::move(hint)};
}

/// Converts a rounded length to pixels, and keeps it from reaching 0.
int side(double length) { return static_cast<int>(std::clamp(length, 1.0, 2e9)); }

/// The size that the model leaves free follows the image's aspect ratio.
Extent tensor_extent(int64_t height, int64_t width, Extent image, Fit fit) {
  const double aspect = static_cast<double>(image.width) / image.height;
  const auto fixed_height = static_cast<int>(height);
  const auto fixed_width = static_cast<int>(width);
  if (height >= 0 && width >= 0) return {fixed_height, fixed_width};
  if (height >= 0) return {fixed_height, side(std::round(fixed_height * aspect))};
  if (width >= 0) return {side(std::round(fixed_width / aspect)), fixed_width};
  if (fit == Fit::stretch) return image;
  const int usual = fit == Fit::crop ? usual_crop_size : usual_letterbox_size;
  return {usual, usual};
}

/// Rounds as torchvision's Resize and CenterCrop do.
void place_cropped(Placement& at, const Preprocess& settings) {
  const auto [height, width] = at.image;
  const bool height_binds =
      settings.resize ? height <= width : int64_t{at.tensor.height} * width >= int64_t{at.tensor.width} * height;
  const auto kept = static_cast<float>(height_binds ? at.tensor.height : at.tensor.width);
  const int bound = settings.resize.value_or(side(std::floor(kept / settings.crop_fraction)));
  at.resized = height_binds ? Extent{bound, side(std::floor(1.0 * bound * width / height))}
                            : Extent{side(std::floor(1.0 * bound * height / width)), bound};
  if (settings.anchor == Anchor::top_left) return;
  at.left = static_cast<int>(std::nearbyint((at.tensor.width - at.resized.width) / 2.0));
  at.top = static_cast<int>(std::nearbyint((at.tensor.height - at.resized.height) / 2.0));
}

/// Rounds as Ultralytics does when it centres, and as YOLOX does when it does not.
void place_letterboxed(Placement& at, Anchor anchor) {
  const double ratio = std::min(1.0 * at.tensor.height / at.image.height, 1.0 * at.tensor.width / at.image.width);
  const auto scaled = [&](int length) {
    return side(anchor == Anchor::center ? std::nearbyint(length * ratio) : std::floor(length * ratio));
  };
  at.resized = {scaled(at.image.height), scaled(at.image.width)};
  if (anchor == Anchor::top_left) return;
  at.left = (at.tensor.width - at.resized.width) / 2;
  at.top = (at.tensor.height - at.resized.height) / 2;
}

float average(const std::array<float, 3>& v) { return v[0] == v[1] && v[1] == v[2] ? v[0] : (v[0] + v[1] + v[2]) / 3; }

float normalise(float byte, const Preprocess& settings, int64_t channel, int channels) {
  const float mean = channels == 1 ? average(settings.mean) : settings.mean[channel];
  const float deviation = channels == 1 ? average(settings.std) : settings.std[channel];
  return (byte * settings.scale - mean) / deviation;
}

/// The lookup table from a byte to its normalised value: [channels, 256].
Tensor levels_of(const Preprocess& settings, int channels, DType dtype) {
  Tensor levels(DType::f64, {channels, 256});
  const std::span<double> values = levels.mutable_values<double>();
  for (int c = 0; c < channels; ++c) {
    for (int byte = 0; byte < 256; ++byte)
      values[c * 256 + byte] = normalise(static_cast<float>(byte), settings, c, channels);
  }
  try {
    return convert_input(levels, dtype);
  } catch (const Error&) {
    throw Error(ErrorKind::bad_option, fmt::format("it takes {}, which cannot hold normalised pixels", name_of(dtype)),
                "such a model normalises for itself: give only a fit, such as preprocess=stretch");
  }
}

}  // namespace

Preprocessor::Preprocessor(const Preprocess& settings, DType dtype, Shape sample)
    : settings_(settings), sample_(std::move(sample)) {
  const int rank = static_cast<int>(sample_.size());
  const int leading = std::max(rank - 3, 0);
  const Shape declared = sample_;
  const auto no_image = [&] {
    return unfit(declared, "which is not that of an image with 1 or 3 channels", "give it arrays instead of images");
  };
  if (rank < 2) throw no_image();
  for (int64_t& size : std::span(sample_).first(leading)) {
    if (std::abs(std::exchange(size, 1)) != 1) throw no_image();
  }

  height_axis_ = leading;
  if (rank > 2) {
    const bool looks_last = is_channel_count(sample_.back()) && !is_channel_count(sample_[leading]);
    channels_last_ = settings.layout ? settings.layout == ImageLayout::nhwc : looks_last;
    if (!channels_last_) ++height_axis_;
    int64_t& channels = channels_last_ ? sample_.back() : sample_[leading];
    if (channels < 0) channels = settings.color == PixelFormat::grey ? 1 : 3;
    if (!is_channel_count(channels)) {
      if (!settings.layout) throw no_image();
      throw unfit(declared, "which does not have the layout that preprocess names", "leave the layout out");
    }
    channels_ = static_cast<int>(channels);
  }
  if (channels_ == 1 && settings.color.value_or(PixelFormat::grey) != PixelFormat::grey) {
    throw unfit(declared, "with one channel, but preprocess asks for colour", "leave rgb or bgr out");
  }

  if (settings.size) {
    const auto fix = [&](int64_t& size, int wanted) {
      if (size >= 0 && size != wanted) {
        throw unfit(declared, fmt::format("but preprocess has size={}x{}", settings.size->height, settings.size->width),
                    "a size is HEIGHTxWIDTH; leave it out to take the model's");
      }
      size = wanted;
    };
    fix(sample_[height_axis_], settings.size->height);
    fix(sample_[height_axis_ + 1], settings.size->width);
  }
  const int64_t short_side = std::min(sample_[height_axis_], sample_[height_axis_ + 1]);
  if (short_side == 0) throw no_image();
  if (settings.fit == Fit::crop && settings.resize && *settings.resize < short_side) {
    throw unfit(declared, fmt::format("which cannot be cropped from resize={}", *settings.resize),
                "resize is the short side before cropping");
  }
  levels_ = levels_of(settings, channels_, dtype);
}

Placement Preprocessor::place(const Image& image) const {
  const Extent original{image.height(), image.width()};
  const Extent tensor = tensor_extent(sample_[height_axis_], sample_[height_axis_ + 1], original, settings_.fit);
  Placement at{.image = original, .tensor = tensor, .resized = tensor};
  if (settings_.fit == Fit::crop) place_cropped(at, settings_);
  if (settings_.fit == Fit::letterbox) place_letterboxed(at, settings_.anchor);
  return at;
}

Prepared Preprocessor::prepare(const Image& given) const {
  const Image image = given.decoded();
  const bool keeps_levels = !image.levels().empty() && is_float(levels_.dtype());
  const bool like_opencv = settings_.filter == Filter::linear && !keeps_levels;
  const Placement at = place(image);
  const auto visible_taps = [&](int Extent::*side, int origin) {
    const int first = std::max(-origin, 0);
    const int count = std::min(at.tensor.*side - origin, at.resized.*side) - first;
    return like_opencv ? opencv_taps(at.image.*side, at.resized.*side, first, count)
                       : pillow_taps(at.image.*side, at.resized.*side, first, count, settings_.filter);
  };
  Shape shape = sample_;
  shape[height_axis_] = at.tensor.height;
  shape[height_axis_ + 1] = at.tensor.width;
  Resampling resampling{.image = image,
                        .across = visible_taps(&Extent::width, at.left),
                        .down = visible_taps(&Extent::height, at.top),
                        .like_opencv = like_opencv,
                        .shape = std::move(shape),
                        .height = at.tensor.height,
                        .width = at.tensor.width,
                        .top = std::max(at.top, 0),
                        .left = std::max(at.left, 0),
                        .pad = settings_.pad,
                        .channels_last = channels_last_,
                        .reversed = image.format() != settings_.color.value_or(PixelFormat::rgb),
                        .levels = levels_};
  const bool grey = channels_ == 1 || settings_.color == PixelFormat::grey;
  if (keeps_levels) return normalised(resample_levels(resampling, grey), resampling.shape);
  const Image read = crop_to_taps(image, resampling.across, resampling.down);
  resampling.image = grey ? to_grey(read) : read;
  return resampling;
}

Tensor Preprocessor::normalised(std::span<const float> values, const Shape& shape) const {
  Tensor tensor(DType::f32, shape);
  const std::span<float> to = tensor.mutable_values<float>();
  const int64_t area = tensor.size() / channels_;
  for (int64_t i = 0; i < tensor.size(); ++i) {
    to[i] = normalise(values[i], settings_, channels_last_ ? i % channels_ : i / area, channels_);
  }
  return convert_input(tensor, levels_.dtype());
}

}  // namespace anybatch
