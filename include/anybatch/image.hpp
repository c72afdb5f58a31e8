#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>

namespace anybatch {

/// The bytes of one pixel, in order. OpenCV's images are `bgr`; Pillow's are `rgb`.
enum class PixelFormat : std::uint8_t { grey, rgb, bgr };

/// A view of rows of 8-bit pixels, top row first. An engine turns it into a tensor as its `preprocess` option says.
class Image {
 public:
  /// A row starts every `row_stride` bytes; 0 means that rows have no gaps. Throws if `pixels` is too short.
  /// `owner`, if given, keeps the pixels alive for as long as any copy of the image.
  Image(std::span<const std::uint8_t> pixels, int width, int height, PixelFormat format, std::int64_t row_stride = 0,
        std::shared_ptr<const void> owner = {});

  /// Decodes a JPEG, PNG or BMP file, whatever its name, and turns it upright as its EXIF orientation says.
  static Image read(const std::filesystem::path& file);

  int width() const { return width_; }
  int height() const { return height_; }
  PixelFormat format() const { return format_; }
  int channels() const { return format_ == PixelFormat::grey ? 1 : 3; }
  std::int64_t row_stride() const { return row_stride_; }
  /// The `width() * channels()` bytes of row `y`.
  const std::uint8_t* row(std::int64_t y) const { return pixels_ + y * row_stride_; }

 private:
  const std::uint8_t* pixels_;
  int width_;
  int height_;
  PixelFormat format_;
  std::int64_t row_stride_;
  std::shared_ptr<const void> owner_;
};

}  // namespace anybatch
