#include "data/resize.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <memory>
#include <vector>

#include "base/shape.hpp"

// Rows are resampled, rounded to bytes, and then columns are, with weights in fixed point. That is the order and the
// precision of Pillow, so a model sees the very bytes that it was trained on.
namespace anybatch {
namespace {

using Pixels = std::vector<std::uint8_t>;

constexpr int fraction_bits = 22;
constexpr std::int32_t one_half = 1 << (fraction_bits - 1);

std::uint8_t to_byte(std::int32_t sum) { return std::clamp(sum >> fraction_bits, 0, 255); }

double triangle(double x) { return std::max(1 - std::abs(x), 0.0); }

/// Keys' cubic with a = -0.5.
double cubic(double distance) {
  const double x = std::abs(distance);
  if (x < 1) return (1.5 * x - 2.5) * x * x + 1;
  return x < 2 ? -0.5 * (((x - 5) * x + 8) * x - 4) : 0;
}

/// For each position of the result along one axis, the source pixels that make it.
struct Taps {
  struct Run {
    int first;
    int count;
    std::size_t weights_at;
  };
  std::vector<Run> runs;
  std::vector<std::int32_t> weights;

  Taps(int from_size, int to_size, int first, int count, Filter filter) {
    const double step = static_cast<double>(from_size) / to_size;
    const double width = filter == Filter::linear ? 1 : std::max(step, 1.0);
    const double reach = (filter == Filter::bicubic ? 2 : 1) * width;
    const auto kernel = filter == Filter::bicubic ? cubic : triangle;
    for (int i = first; i < first + count; ++i) {
      const double center = (i + 0.5) * step;
      const int begin = std::max(static_cast<int>(std::lround(center - reach)), 0);
      const int end = std::min(static_cast<int>(std::lround(center + reach)), from_size);
      const auto weight = [&](int at) { return kernel((at + 0.5 - center) / width); };
      double total = 0;
      for (int at = begin; at < end; ++at) total += weight(at);
      runs.push_back({begin, end - begin, weights.size()});
      for (int at = begin; at < end; ++at) {
        weights.push_back(static_cast<std::int32_t>(std::lround(weight(at) / total * (1 << fraction_bits))));
      }
    }
  }
};

template <int Channels>
void resample_row(const std::uint8_t* from, const Taps& taps, std::uint8_t* to) {
  for (const Taps::Run& run : taps.runs) {
    std::array<std::int32_t, Channels> sums{};
    const std::uint8_t* pixel = from + int64_t{run.first} * Channels;
    for (const std::int32_t weight : std::span(&taps.weights[run.weights_at], run.count)) {
      for (int c = 0; c < Channels; ++c) sums[c] += weight * pixel[c];
      pixel += Channels;
    }
    for (const std::int32_t sum : sums) *to++ = to_byte(sum + one_half);
  }
}

Image resample_rows(const Image& image, const Taps& taps) {
  const int64_t row_bytes = std::ssize(taps.runs) * image.channels();
  const auto pixels = std::make_shared<Pixels>(row_bytes * image.height());
  const auto resample = image.channels() == 1 ? resample_row<1> : resample_row<3>;
  for (int y = 0; y < image.height(); ++y) resample(image.row(y), taps, &(*pixels)[y * row_bytes]);
  return {*pixels, static_cast<int>(taps.runs.size()), image.height(), image.format(), 0, pixels};
}

/// `image` begins at row `top` of the one that `taps` count in.
Image resample_columns(const Image& image, int top, const Taps& taps) {
  const int64_t row_bytes = int64_t{image.width()} * image.channels();
  const auto pixels = std::make_shared<Pixels>(row_bytes * taps.runs.size());
  std::vector<std::int32_t> sums(row_bytes);
  auto to = pixels->begin();
  for (const Taps::Run& run : taps.runs) {
    std::ranges::fill(sums, one_half);
    for (int k = 0; k < run.count; ++k) {
      const std::uint8_t* from = image.row(run.first + k - top);
      const std::int32_t weight = taps.weights[run.weights_at + k];
      for (int64_t i = 0; i < row_bytes; ++i) sums[i] += weight * from[i];
    }
    to = std::transform(sums.begin(), sums.end(), to, to_byte);
  }
  return {*pixels, image.width(), static_cast<int>(taps.runs.size()), image.format(), 0, pixels};
}

Image crop(const Image& image, const Region& kept) {
  const auto [height, width] = kept.extent;
  const std::uint8_t* begin = image.row(kept.top) + int64_t{kept.left} * image.channels();
  const std::span pixels(begin, (height - 1) * image.row_stride() + int64_t{width} * image.channels());
  return {pixels, width, height, image.format(), image.row_stride(), std::make_shared<Image>(image)};
}

}  // namespace

Image resize(const Image& image, Extent resized, const Region& kept, Filter filter) {
  if (resized == Extent{image.height(), image.width()}) return crop(image, kept);
  const Taps across(image.width(), resized.width, kept.left, kept.extent.width, filter);
  const Taps down(image.height(), resized.height, kept.top, kept.extent.height, filter);
  const int top = down.runs.front().first;
  const int bottom = down.runs.back().first + down.runs.back().count;
  const Image needed = crop(image, {.top = top, .extent = {bottom - top, image.width()}});
  return resample_columns(resample_rows(needed, across), top, down);
}

Image to_grey(const Image& image) {
  if (image.format() == PixelFormat::grey) return image;
  const int red = image.format() == PixelFormat::rgb ? 0 : 2;
  const auto pixels = std::make_shared<Pixels>(int64_t{image.width()} * image.height());
  auto to = pixels->begin();
  for (int y = 0; y < image.height(); ++y) {
    const std::uint8_t* pixel = image.row(y);
    for (int x = 0; x < image.width(); ++x, pixel += 3) {
      *to++ = (19595 * pixel[red] + 38470 * pixel[1] + 7471 * pixel[2 - red] + 32768) >> 16;
    }
  }
  return {*pixels, image.width(), image.height(), PixelFormat::grey, 0, pixels};
}

}  // namespace anybatch
