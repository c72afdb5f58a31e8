#pragma once

#include <algorithm>
#include <array>
#include <filesystem>
#include <span>
#include <string>

#include "data/images/bitmap.hpp"

namespace anybatch {

/// An RGB copy of an image, to draw on.
class Canvas {
 public:
  explicit Canvas(const Image& image);

  // Each draws in a colour that `key` picks.
  using Point = std::array<float, 2>;
  /// With `caption` at the first corner.
  void draw_frame(const std::array<Point, 4>& corners, std::string caption, int key) const;
  void draw_dot(Point centre, int key) const;
  /// Colours, without hiding them, the pixels that are not 0 in `mask`, which has a byte for each.
  void tint(std::span<const std::uint8_t> mask, int key) const;

  void save_jpeg(const std::filesystem::path& file) const;

 private:
  using Color = std::array<std::uint8_t, 3>;
  static Color color_of(int key);
  int zoom() const { return 1 + std::max(bitmap_.width, bitmap_.height) / 1000; }
  /// A square of twice this `radius`.
  void stamp(Point centre, int radius, Color color) const;
  void write(std::string caption, Point corner, Color ground) const;
  void fill(int left, int top, int right, int bottom, Color color) const;

  Bitmap bitmap_;
};

/// Whether a file begins as those of `save_jpeg` do, with tables that a camera or an editor would not write.
bool is_drawing(std::string_view start);

}  // namespace anybatch
