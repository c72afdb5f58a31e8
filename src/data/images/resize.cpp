#include "data/images/resize.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <memory>
#include <vector>

#include "base/dtype.hpp"
#include "base/shape.hpp"
#include "base/system/threads.hpp"

namespace anybatch {
namespace {

using Pixels = std::vector<std::uint8_t>;

constexpr std::int32_t one_half = 1 << (tap_fraction_bits - 1);

std::uint8_t to_byte(std::int32_t sum) { return std::clamp(sum >> tap_fraction_bits, 0, 255); }

double triangle(double x) { return std::max(1 - std::abs(x), 0.0); }

/// Keys' cubic with a = -0.5.
double cubic(double distance) {
  const double x = std::abs(distance);
  if (x < 1) return (1.5 * x - 2.5) * x * x + 1;
  return x < 2 ? -0.5 * (((x - 5) * x + 8) * x - 4) : 0;
}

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

Image resample_columns(const Image& image, const Taps& taps) {
  const int64_t row_bytes = int64_t{image.width()} * image.channels();
  const auto pixels = std::make_shared<Pixels>(row_bytes * taps.runs.size());
  std::vector<std::int32_t> sums(row_bytes);
  auto to = pixels->begin();
  for (const Taps::Run& run : taps.runs) {
    std::ranges::fill(sums, one_half);
    for (int k = 0; k < run.count; ++k) {
      const std::uint8_t* from = image.row(run.first + k);
      const std::int32_t weight = taps.weights[run.weights_at + k];
      for (int64_t i = 0; i < row_bytes; ++i) sums[i] += weight * from[i];
    }
    to = std::transform(sums.begin(), sums.end(), to, to_byte);
  }
  return {*pixels, image.width(), static_cast<int>(taps.runs.size()), image.format(), 0, pixels};
}

Image resample_like_opencv(const Image& image, const Taps& across, const Taps& down) {
  const int channels = image.channels();
  const int64_t row_bytes = std::ssize(across.runs) * channels;
  const auto blend_row = [&](int y, std::vector<std::int32_t>& sums) {
    auto sum = sums.begin();
    for (const Taps::Run& run : across.runs) {
      const std::uint8_t* left = image.row(y) + int64_t{run.first} * channels;
      const std::uint8_t* right = left + int64_t{run.count - 1} * channels;
      const std::int32_t* weight = &across.weights[run.weights_at];
      for (int c = 0; c < channels; ++c) *sum++ = (weight[0] * left[c] + weight[1] * right[c]) >> 4;
    }
  };
  const auto pixels = std::make_shared<Pixels>(row_bytes * down.runs.size());
  std::vector<std::int32_t> upper(row_bytes);
  std::vector<std::int32_t> lower(row_bytes);
  auto to = pixels->begin();
  for (const Taps::Run& run : down.runs) {
    blend_row(run.first, upper);
    blend_row(run.first + run.count - 1, lower);
    const auto blend = [first = down.weights[run.weights_at], second = down.weights[run.weights_at + 1]](int a, int b) {
      return ((first * a >> 16) + (second * b >> 16) + 2) >> 2;
    };
    to = std::transform(upper.begin(), upper.end(), lower.begin(), to, blend);
  }
  return {*pixels, static_cast<int>(across.runs.size()), static_cast<int>(down.runs.size()), image.format(), 0, pixels};
}

bool only_copies(const Taps& taps, int from_size) {
  const auto takes_one = [](const Taps::Run& run) { return run.count == 1; };
  const auto skips = [](const Taps::Run& a, const Taps::Run& b) { return b.first != a.first + 1; };
  return std::ssize(taps.runs) == from_size && std::ranges::all_of(taps.runs, takes_one) &&
         std::ranges::adjacent_find(taps.runs, skips) == taps.runs.end();
}

/// Makes the taps relative to the first pixel that they read. Returns that pixel, and how many they read.
std::pair<int, int> rebase(Taps& taps) {
  const int first = taps.runs.front().first;
  for (Taps::Run& run : taps.runs) run.first -= first;
  return {first, taps.runs.back().first + taps.runs.back().count};
}

Tensor tensor_of(const Resampling& resampling) {
  Image pixels = resampling.image;
  if (resampling.like_opencv) {
    pixels = resample_like_opencv(pixels, resampling.across, resampling.down);
  } else {
    if (!only_copies(resampling.across, pixels.width())) pixels = resample_rows(pixels, resampling.across);
    if (!only_copies(resampling.down, pixels.height())) pixels = resample_columns(pixels, resampling.down);
  }

  Tensor tensor(resampling.levels.dtype(), resampling.shape);
  const int64_t channels = resampling.levels.shape()[0];
  const int64_t area = int64_t{resampling.height} * resampling.width;
  const int64_t step = resampling.channels_last ? channels : 1;
  const int64_t from_step = pixels.channels();
  const int64_t columns = pixels.width();
  visit_dtype(tensor.dtype(), [&]<class T>(std::type_identity<T>) {
    for (int64_t c = 0; c < channels; ++c) {
      const T* level = &resampling.levels.values<T>()[c * 256];
      T* plane = &tensor.mutable_values<T>()[resampling.channels_last ? c : c * area];
      if (columns * pixels.height() < area) {
        for (int64_t i = 0; i < area; ++i) plane[i * step] = level[resampling.pad];
      }
      const int64_t from_channel = from_step == 1 ? 0 : resampling.reversed ? 2 - c : c;
      for (int64_t y = 0; y < pixels.height(); ++y) {
        const std::uint8_t* from = pixels.row(y) + from_channel;
        T* to = plane + ((resampling.top + y) * resampling.width + resampling.left) * step;
        for (int64_t x = 0; x < columns; ++x) to[x * step] = level[from[x * from_step]];
      }
    }
  });
  return tensor;
}

}  // namespace

Taps opencv_taps(int from_size, int to_size, int first, int count) {
  const double step = 1 / (static_cast<double>(to_size) / from_size);
  Taps taps;
  for (int i = first; i < first + count; ++i) {
    const auto position = static_cast<float>((i + 0.5) * step - 0.5);
    const float share = position - std::floor(position);
    const int begin = std::clamp(static_cast<int>(std::floor(position)), 0, from_size - 1);
    const int last = std::clamp(static_cast<int>(std::ceil(position)), 0, from_size - 1);
    taps.runs.push_back({begin, last - begin + 1, static_cast<std::int32_t>(taps.weights.size())});
    for (const float weight : {1 - share, share})
      taps.weights.push_back(static_cast<std::int32_t>(std::lrint(weight * 2048)));
  }
  return taps;
}

Taps pillow_taps(int from_size, int to_size, int first, int count, Filter filter) {
  const double step = static_cast<double>(from_size) / to_size;
  const double width = filter == Filter::linear ? 1 : std::max(step, 1.0);
  const double reach = from_size == to_size ? 0.5 : (filter == Filter::bicubic ? 2 : 1) * width;
  const auto kernel = filter == Filter::bicubic ? cubic : triangle;
  Taps taps;
  for (int i = first; i < first + count; ++i) {
    const double center = (i + 0.5) * step;
    const int begin = std::max(static_cast<int>(std::lround(center - reach)), 0);
    const int end = std::min(static_cast<int>(std::lround(center + reach)), from_size);
    const auto weight = [&](int at) { return kernel((at + 0.5 - center) / width); };
    double total = 0;
    for (int at = begin; at < end; ++at) total += weight(at);
    taps.runs.push_back({begin, end - begin, static_cast<std::int32_t>(taps.weights.size())});
    for (int at = begin; at < end; ++at) {
      taps.weights.push_back(static_cast<std::int32_t>(std::lround(weight(at) / total * (1 << tap_fraction_bits))));
    }
  }
  return taps;
}

Image crop_to_taps(const Image& image, Taps& across, Taps& down) {
  const auto [left, width] = rebase(across);
  const auto [top, height] = rebase(down);
  const std::uint8_t* begin = image.row(top) + int64_t{left} * image.channels();
  const std::span pixels(begin, (height - 1) * image.row_stride() + int64_t{width} * image.channels());
  return {pixels, width, height, image.format(), image.row_stride(), std::make_shared<Image>(image)};
}

std::vector<Tensor> resample(std::span<const Resampling> resamplings) {
  std::vector<Tensor> tensors(resamplings.size());
  std::ranges::transform(resamplings, tensors.begin(), tensor_of);
  return tensors;
}

std::vector<Tensor> resample_in_parallel(int64_t count, const std::function<Prepared(int64_t)>& nth,
                                         const Resampler& resampler) {
  constexpr int64_t enough_pixels = 1 << 20;
  const int64_t share = std::clamp<int64_t>(count / current_threads(), 1, 8);
  std::vector<Tensor> tensors(count);
  parallel_for(ceil_div(count, share), [&](int64_t task) {
    for (int64_t next = task * share, end = std::min(next + share, count); next < end;) {
      std::vector<Resampling> group;
      std::vector<int64_t> places;
      for (int64_t pixels = 0; next < end && pixels < enough_pixels; ++next) {
        Prepared prepared = nth(next);
        auto* resampling = std::get_if<Resampling>(&prepared);
        if (resampling == nullptr) {
          tensors[next] = std::get<Tensor>(prepared);
          continue;
        }
        pixels += int64_t{resampling->image.width()} * resampling->image.height();
        group.push_back(std::move(*resampling));
        places.push_back(next);
      }
      if (group.empty()) continue;
      for (auto place = places.begin(); const Tensor& tensor : resampler(group)) tensors[*place++] = tensor;
    }
  });
  return tensors;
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
