#pragma once

#include <array>
#include <filesystem>
#include <string>

#include "data/images/bitmap.hpp"

namespace anybatch {

/// An RGB copy of an image, to draw on.
class Canvas {
 public:
  explicit Canvas(const Image& image);

  /// A frame with `caption` at its top, in a colour that `key` picks.
  void draw_box(const std::array<float, 4>& left_top_right_bottom, std::string caption, int key) const;
  void save_jpeg(const std::filesystem::path& file) const;

 private:
  using Color = std::array<std::uint8_t, 3>;
  void fill(int left, int top, int right, int bottom, Color color) const;

  Bitmap bitmap_;
};

/// Whether a file begins as those of `save_jpeg` do, with tables that a camera or an editor would not write.
bool is_drawing(std::string_view start);

}  // namespace anybatch
