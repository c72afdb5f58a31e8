#include "data/images/bitmap.hpp"

#include <libexif/exif-data.h>

#include <algorithm>
#include <string>
#include <utility>

#include "base/error.hpp"

namespace anybatch {
namespace {

constexpr std::int64_t max_side = 65535;
constexpr std::int64_t max_pixels = std::int64_t{1} << 28;

Bitmap upright(const Bitmap& stored) {
  const int orientation = stored.orientation;
  if (orientation < 2 || orientation > 8) return stored;
  const bool transposed = orientation >= 5;
  const bool mirror_x = orientation == 2 || orientation == 3 || orientation == 7 || orientation == 8;
  const bool mirror_y = orientation == 3 || orientation == 4 || orientation == 6 || orientation == 7;
  const std::int64_t bytes = stored.pixel_bytes();
  Bitmap turned(transposed ? stored.height : stored.width, transposed ? stored.width : stored.height, stored.channels,
                stored.channel_bytes);
  for (std::int64_t y = 0; y < turned.height; ++y) {
    for (std::int64_t x = 0; x < turned.width; ++x) {
      auto [from_x, from_y] = transposed ? std::pair(y, x) : std::pair(x, y);
      if (mirror_x) from_x = stored.width - 1 - from_x;
      if (mirror_y) from_y = stored.height - 1 - from_y;
      std::copy_n(stored.row(from_y) + from_x * bytes, bytes, turned.row(y) + x * bytes);
    }
  }
  return turned;
}

}  // namespace

Bitmap::Bitmap(std::int64_t columns, std::int64_t rows, int channel_count, int bytes_per_channel,
               const PixelCheck& check)
    : width(static_cast<int>(columns)),
      height(static_cast<int>(rows)),
      channels(channel_count),
      channel_bytes(bytes_per_channel) {
  check_image_size(columns, rows);
  if (check) check(columns * rows);
  pixels_ = std::make_shared<std::vector<std::uint8_t>>(columns * rows * pixel_bytes());
}

void Bitmap::copy_rgba(const std::uint8_t* rgba) const {
  for (std::int64_t i = 0; i < std::int64_t{width} * height; ++i) std::copy_n(rgba + 4 * i, 3, row(0) + 3 * i);
}

Image Bitmap::image() const {
  const Bitmap turned = upright(*this);
  const std::vector<std::uint8_t>& bytes = *turned.pixels_;
  const PixelFormat format = channels == 1 ? PixelFormat::grey : PixelFormat::rgb;
  if (channel_bytes == 1) return {bytes, turned.width, turned.height, format, 0, turned.pixels_};
  const std::span levels(reinterpret_cast<const std::uint16_t*>(bytes.data()), bytes.size() / 2);
  return Image::from_levels(levels, turned.width, turned.height, format);
}

void check_image_size(std::int64_t width, std::int64_t height) {
  if (width > 0 && height > 0 && width <= max_side && height <= max_side && width * height <= max_pixels) return;
  throw Error(ErrorKind::bad_input, fmt::format("the image is {} x {} pixels", width, height),
              fmt::format("the limits are 1 to {} pixels a side and 2^28 in all", max_side));
}

int orientation_in(std::string_view exif) {
  const std::string tagged = fmt::format("{}{}", exif.starts_with(exif_tag) ? "" : exif_tag, exif);
  const std::unique_ptr<ExifData, decltype(&exif_data_unref)> data(
      exif_data_new_from_data(reinterpret_cast<const unsigned char*>(tagged.data()), tagged.size()), exif_data_unref);
  const ExifEntry* entry = data ? exif_content_get_entry(data->ifd[EXIF_IFD_0], EXIF_TAG_ORIENTATION) : nullptr;
  if (entry == nullptr || entry->size < 2) return 1;
  return exif_get_short(entry->data, exif_data_get_byte_order(data.get()));
}

Error damaged_image(std::string_view format, std::string_view cause) {
  return {ErrorKind::bad_file, fmt::format("damaged {}: {}", format, cause)};
}

}  // namespace anybatch
