#pragma once

#include <string_view>

#include "data/images/bitmap.hpp"

namespace anybatch {

/// Whether a file that begins with these bytes (16 are enough) is a JPEG, PNG, BMP, GIF, WebP or TIFF.
bool is_image(std::string_view start);
/// The pixels as they are stored, without alpha. Of several frames or pages, the first.
Bitmap decode_image(std::string_view bytes, const PixelCheck& check = {});

}  // namespace anybatch
