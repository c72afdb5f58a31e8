#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <vector>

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

  /// A copy of 16-bit pixels, in rows without gaps. A float input gets these `levels`, and any other 8 bits of them.
  static Image from_levels(std::span<const std::uint16_t> levels, int width, int height, PixelFormat format);

  /// Decodes a JPEG, PNG, BMP, GIF, WebP or TIFF file, whatever its name, and turns it upright as its orientation says.
  static Image read(const std::filesystem::path& file);
  /// Stands for a file that a run reads when it gets to it, so that a list of any length takes little memory. It has no
  /// pixels of its own, and its size is 0.
  static Image deferred(const std::filesystem::path& file);
  bool is_deferred() const { return file_ != nullptr; }
  /// This image or, if it is deferred, what its file holds.
  Image decoded() const { return is_deferred() ? read(*file_) : *this; }

  int width() const { return width_; }
  int height() const { return height_; }
  PixelFormat format() const { return format_; }
  int channels() const { return format_ == PixelFormat::grey ? 1 : 3; }
  std::int64_t row_stride() const { return row_stride_; }
  /// The `width() * channels()` bytes of row `y`.
  const std::uint8_t* row(std::int64_t y) const { return pixels_ + y * row_stride_; }
  /// All pixels in 16 bits. Empty if the image has only 8.
  std::span<const std::uint16_t> levels() const { return levels_ ? *levels_ : std::span<const std::uint16_t>(); }

 private:
  Image() = default;

  const std::uint8_t* pixels_ = nullptr;
  int width_ = 0;
  int height_ = 0;
  PixelFormat format_ = PixelFormat::rgb;
  std::int64_t row_stride_ = 0;
  std::shared_ptr<const void> owner_;
  std::shared_ptr<const std::vector<std::uint16_t>> levels_;
  std::shared_ptr<const std::filesystem::path> file_;
};

}  // namespace anybatch
