#include "anybatch/image.hpp"

#include <libexif/exif-data.h>

#include <algorithm>
#include <string>
#include <utility>

#include "base/error.hpp"
#include "base/files.hpp"
#include "data/codecs.hpp"

namespace anybatch {
namespace {

constexpr std::int64_t max_side = 65535;
constexpr std::int64_t max_pixels = std::int64_t{1} << 28;

void check_size(std::int64_t width, std::int64_t height) {
  if (width > 0 && height > 0 && width <= max_side && height <= max_side && width * height <= max_pixels) return;
  throw Error(ErrorKind::bad_input, fmt::format("the image is {} x {} pixels", width, height),
              fmt::format("the limits are 1 to {} pixels a side and 2^28 in all", max_side));
}

int orientation_in(const std::string& exif) {
  const std::unique_ptr<ExifData, decltype(&exif_data_unref)> data(
      exif_data_new_from_data(reinterpret_cast<const unsigned char*>(exif.data()), exif.size()), exif_data_unref);
  const ExifEntry* entry = data ? exif_content_get_entry(data->ifd[EXIF_IFD_0], EXIF_TAG_ORIENTATION) : nullptr;
  if (entry == nullptr || entry->size < 2) return 1;
  return exif_get_short(entry->data, exif_data_get_byte_order(data.get()));
}

Bitmap upright(const Bitmap& stored) {
  const int orientation = stored.exif.empty() ? 1 : orientation_in(stored.exif);
  if (orientation < 2 || orientation > 8) return stored;
  const bool transposed = orientation >= 5;
  const bool mirror_x = orientation == 2 || orientation == 3 || orientation == 7 || orientation == 8;
  const bool mirror_y = orientation == 3 || orientation == 4 || orientation == 6 || orientation == 7;
  const int channels = stored.channels;
  Bitmap turned(transposed ? stored.height : stored.width, transposed ? stored.width : stored.height, channels);
  for (std::int64_t y = 0; y < turned.height; ++y) {
    for (std::int64_t x = 0; x < turned.width; ++x) {
      auto [from_x, from_y] = transposed ? std::pair(y, x) : std::pair(x, y);
      if (mirror_x) from_x = stored.width - 1 - from_x;
      if (mirror_y) from_y = stored.height - 1 - from_y;
      std::copy_n(stored.row(from_y) + from_x * channels, channels, turned.row(y) + x * channels);
    }
  }
  return turned;
}

}  // namespace

Bitmap::Bitmap(std::int64_t columns, std::int64_t rows, int channel_count)
    : width(static_cast<int>(columns)), height(static_cast<int>(rows)), channels(channel_count) {
  check_size(columns, rows);
  pixels_ = std::make_shared<std::vector<std::uint8_t>>(columns * rows * channels);
}

Image Bitmap::image() const {
  return {*pixels_, width, height, channels == 1 ? PixelFormat::grey : PixelFormat::rgb, 0, pixels_};
}

Image::Image(std::span<const std::uint8_t> pixels, int width, int height, PixelFormat format, std::int64_t row_stride,
             std::shared_ptr<const void> owner)
    : pixels_(pixels.data()),
      width_(width),
      height_(height),
      format_(format),
      row_stride_(row_stride),
      owner_(std::move(owner)) {
  check_size(width, height);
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

Image Image::read(const std::filesystem::path& file) {
  const std::string bytes = read_file(file);
  try {
    return upright(decode_image(bytes)).image();
  } catch (const Error& error) {
    throw error.within(fmt::format("image '{}'", file.string()));
  }
}

}  // namespace anybatch
