#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string_view>
#include <vector>

#include "anybatch/error.hpp"
#include "anybatch/image.hpp"

namespace anybatch {

/// Is told how many pixels a file claims to have, before their memory is taken. It may throw to refuse them.
using PixelCheck = std::function<void(std::int64_t pixels)>;

/// Grey or RGB pixels that can be written to. Copies share them.
class Bitmap {
 public:
  /// A channel takes 1 byte, or 2 in this machine's order. Throws if the size passes the limit on images.
  Bitmap(std::int64_t columns, std::int64_t rows, int channel_count, int bytes_per_channel = 1,
         const PixelCheck& check = {});

  std::int64_t pixel_bytes() const { return std::int64_t{channels} * channel_bytes; }
  std::uint8_t* row(std::int64_t y) const { return pixels_->data() + y * width * pixel_bytes(); }
  /// Takes the colours, and leaves the alpha, of dense rows of RGBA bytes.
  void copy_rgba(const std::uint8_t* rgba) const;
  /// The image, rotated and flipped as `orientation` says.
  Image image() const;

  int width;
  int height;
  int channels;
  int channel_bytes;
  int orientation = 1;  ///< As EXIF and TIFF number them.

 private:
  std::shared_ptr<std::vector<std::uint8_t>> pixels_;
};

void check_image_size(std::int64_t width, std::int64_t height);

/// What precedes EXIF data in a JPEG, and sometimes elsewhere.
constexpr std::string_view exif_tag{"Exif\0\0", 6};
/// The orientation in EXIF data, or 1 (upright) if it has none.
int orientation_in(std::string_view exif);

Error damaged_image(std::string_view format, std::string_view cause);

}  // namespace anybatch
