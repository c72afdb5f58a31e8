#include "data/images/draw.hpp"

#include <stb_easy_font.h>
#include <stb_image_write.h>

#include <algorithm>
#include <vector>

#include "base/system/files.hpp"

namespace anybatch {
namespace {

std::string jpeg_of(const Bitmap& rgb) {
  std::string bytes;
  const auto append = [](void* to, void* data, int size) {
    static_cast<std::string*>(to)->append(static_cast<const char*>(data), size);
  };
  stbi_write_jpg_to_func(append, &bytes, rgb.width, rgb.height, 3, rgb.row(0), 92);
  return bytes;
}

}  // namespace

Canvas::Canvas(const Image& image) : bitmap_(image.width(), image.height(), 3) {
  const bool reversed = image.format() == PixelFormat::bgr;
  for (int y = 0; y < image.height(); ++y) {
    for (std::int64_t i = 0; i < std::int64_t{3} * image.width(); ++i) {
      bitmap_.row(y)[i] = image.row(y)[image.channels() == 1 ? i / 3 : reversed ? i + 2 - 2 * (i % 3) : i];
    }
  }
}

void Canvas::fill(int left, int top, int right, int bottom, Color color) const {
  for (int y = std::max(top, 0); y < std::min(bottom, bitmap_.height); ++y) {
    for (std::int64_t x = std::max(left, 0); x < std::min(right, bitmap_.width); ++x) {
      std::ranges::copy(color, bitmap_.row(y) + 3 * x);
    }
  }
}

void Canvas::draw_box(const std::array<float, 4>& left_top_right_bottom, std::string caption, int key) const {
  constexpr std::array<Color, 6> palette = {
      {{230, 25, 75}, {0, 130, 200}, {40, 150, 60}, {220, 110, 20}, {145, 30, 180}, {0, 128, 128}}};
  const Color color = palette[static_cast<unsigned>(key) % palette.size()];
  const int zoom = 1 + std::max(bitmap_.width, bitmap_.height) / 1000;
  const int line = 2 * zoom;
  std::array<int, 4> edges{};
  std::ranges::transform(left_top_right_bottom, edges.begin(), [](float at) { return static_cast<int>(at); });
  const auto [left, top, right, bottom] = edges;
  fill(left, top, right, top + line, color);
  fill(left, bottom - line, right, bottom, color);
  fill(left, top, left + line, bottom, color);
  fill(right - line, top, right, bottom, color);

  std::ranges::replace_if(
      caption, [](char c) { return c < ' ' || c > '~'; }, '?');  // The font has only ASCII.
  fill(left, top, left + zoom * (stb_easy_font_width(caption.data()) + 4), top + zoom * 12, color);
  struct Corner {
    float x, y, z, color;
  };
  std::vector<std::array<Corner, 4>> strokes(20 * caption.size());
  strokes.resize(stb_easy_font_print(2, 2, caption.data(), nullptr, strokes.data(),
                                     static_cast<int>(std::span(strokes).size_bytes())));
  for (const auto& stroke : strokes) {
    const auto at = [&](float length) { return zoom * static_cast<int>(length); };
    fill(left + at(stroke[0].x), top + at(stroke[0].y), left + at(stroke[2].x), top + at(stroke[2].y), {255, 255, 255});
  }
}

void Canvas::save_jpeg(const std::filesystem::path& file) const { write_atomically(file, jpeg_of(bitmap_)); }

bool is_drawing(std::string_view start) {
  constexpr std::size_t before_the_size = 154;
  return start.starts_with(jpeg_of({1, 1, 3}).substr(0, before_the_size));
}

}  // namespace anybatch
