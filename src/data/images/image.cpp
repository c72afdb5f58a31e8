#include "anybatch/image.hpp"

#include <algorithm>
#include <string>
#include <utility>

#include "base/error.hpp"
#include "base/system/files.hpp"
#include "data/images/codecs.hpp"

namespace anybatch {

Image::Image(std::span<const std::uint8_t> pixels, int width, int height, PixelFormat format, std::int64_t row_stride,
             std::shared_ptr<const void> owner)
    : pixels_(pixels.data()),
      width_(width),
      height_(height),
      format_(format),
      row_stride_(row_stride),
      owner_(std::move(owner)) {
  check_image_size(width, height);
  const std::int64_t row_bytes = std::int64_t{width} * channels();
  if (row_stride_ == 0) row_stride_ = row_bytes;
  if (row_stride_ < row_bytes) {
    throw Error(ErrorKind::bad_input,
                fmt::format("the image's row stride is {}, but a row has {} bytes", row_stride_, row_bytes),
                "give the stride in bytes, not in pixels");
  }
  const std::int64_t spare = std::ssize(pixels) - row_bytes;
  if (spare < 0 || spare / row_stride_ < height - 1) {
    throw Error(ErrorKind::bad_input, fmt::format("a buffer of {} bytes is too short for {} rows, {} bytes apart",
                                                  pixels.size(), height, row_stride_));
  }
}

Image Image::from_levels(std::span<const std::uint16_t> levels, int width, int height, PixelFormat format) {
  const auto bytes = std::make_shared<std::vector<std::uint8_t>>(levels.size());
  std::ranges::transform(levels, bytes->begin(), [](int level) { return (level + 128) / 257; });
  Image image(*bytes, width, height, format, 0, bytes);
  levels = levels.first(height * image.row_stride());
  image.levels_ = std::make_shared<const std::vector<std::uint16_t>>(levels.begin(), levels.end());
  return image;
}

Image Image::deferred(const std::filesystem::path& file) {
  Image image;
  image.file_ = std::make_shared<const std::filesystem::path>(file);
  return image;
}

Image Image::read(const std::filesystem::path& file) {
  const std::string bytes = read_file(file);
  try {
    return decode_image(bytes).image();
  } catch (const Error& error) {
    throw error.within(fmt::format("image '{}'", file.string()));
  }
}

}  // namespace anybatch
