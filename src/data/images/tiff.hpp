#pragma once

#include <string_view>

#include "data/images/bitmap.hpp"

namespace anybatch {

/// Decodes the first page.
Bitmap decode_tiff(std::string_view bytes, const PixelCheck& check);

}  // namespace anybatch
