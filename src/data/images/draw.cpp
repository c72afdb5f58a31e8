#include "data/images/draw.hpp"

#include <stb_easy_font.h>
#include <stb_image_write.h>

#include <algorithm>
#include <cmath>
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

/// Any number, even a NaN, as a position not far beyond the largest image.
int pixel_at(float position) { return static_cast<int>(std::fmin(std::fmax(std::round(position), -1e5F), 1e5F)); }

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

Canvas::Color Canvas::color_of(int key) {
  constexpr std::array<Color, 6> palette = {
      {{230, 25, 75}, {0, 130, 200}, {40, 150, 60}, {220, 110, 20}, {145, 30, 180}, {0, 128, 128}}};
  return palette[static_cast<unsigned>(key) % palette.size()];
}

void Canvas::stamp(Point centre, int radius, Color color) const {
  const auto [x, y] = std::array{pixel_at(centre[0]), pixel_at(centre[1])};
  fill(x - radius, y - radius, x + radius, y + radius, color);
}

void Canvas::draw_frame(const std::array<Point, 4>& corners, std::string caption, int key) const {
  for (std::size_t i = 0; i < corners.size(); ++i) {
    const auto [x, y] = corners[i];
    const auto [to_x, to_y] = corners[(i + 1) % corners.size()];
    const int steps = 1 + pixel_at(std::max(std::abs(to_x - x), std::abs(to_y - y)));
    for (int step = 0; step < steps; ++step) {
      const float part = static_cast<float>(step) / static_cast<float>(steps);
      stamp({std::lerp(x, to_x, part), std::lerp(y, to_y, part)}, zoom(), color_of(key));
    }
  }
  write(std::move(caption), corners[0], color_of(key));
}

void Canvas::draw_dot(Point centre, int key) const {
  stamp(centre, 3 * zoom(), {255, 255, 255});
  stamp(centre, 2 * zoom(), color_of(key));
}

void Canvas::tint(std::span<const std::uint8_t> mask, int key) const {
  const Color color = color_of(key);
  std::uint8_t* pixel = bitmap_.row(0);
  for (const std::uint8_t inside : mask) {
    for (const std::uint8_t level : color) {
      if (inside != 0) *pixel = (*pixel + level) / 2;
      ++pixel;
    }
  }
}

void Canvas::write(std::string caption, Point corner, Color ground) const {
  const int left = std::max(pixel_at(corner[0]), 0);
  const int top = std::max(pixel_at(corner[1]), 0);
  std::ranges::replace_if(
      caption, [](char c) { return c < ' ' || c > '~'; }, '?');  // The font has only ASCII.
  fill(left, top, left + zoom() * (stb_easy_font_width(caption.data()) + 4), top + zoom() * 12, ground);
  struct Corner {
    float x, y, z, color;
  };
  std::vector<std::array<Corner, 4>> strokes(20 * caption.size());
  strokes.resize(stb_easy_font_print(2, 2, caption.data(), nullptr, strokes.data(),
                                     static_cast<int>(std::span(strokes).size_bytes())));
  for (const auto& stroke : strokes) {
    const auto at = [&](float length) { return zoom() * static_cast<int>(length); };
    fill(left + at(stroke[0].x), top + at(stroke[0].y), left + at(stroke[2].x), top + at(stroke[2].y), {255, 255, 255});
  }
}

void Canvas::save_jpeg(const std::filesystem::path& file) const { write_atomically(file, jpeg_of(bitmap_)); }

bool is_drawing(std::string_view start) {
  constexpr std::size_t before_the_size = 154;
  return start.starts_with(jpeg_of({1, 1, 3}).substr(0, before_the_size));
}

}  // namespace anybatch
