#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "anybatch/image.hpp"

namespace anybatch {

/// Grey or RGB pixels that can be written to. Copies share them.
class Bitmap {
 public:
  /// Throws if the size passes the limit on images.
  Bitmap(std::int64_t columns, std::int64_t rows, int channel_count);

  std::uint8_t* row(std::int64_t y) const { return pixels_->data() + y * width * channels; }
  Image image() const;

  int width;
  int height;
  int channels;
  std::string exif;  ///< As a JPEG's APP1 segment holds it; empty if the file has none.

 private:
  std::shared_ptr<std::vector<std::uint8_t>> pixels_;
};

/// Whether a file that begins with these bytes (16 are enough) is a JPEG, PNG or BMP.
bool is_image(std::string_view start);
/// The pixels as they are stored, in 8 bits and without alpha.
Bitmap decode_image(std::string_view bytes);

}  // namespace anybatch
