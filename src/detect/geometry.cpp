#include "detect/geometry.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace anybatch {
namespace {

/// How one axis of an image lies in the input.
struct Axis {
  double origin;
  double scale;
  int image_size;
  int input_size;

  static Axis across(const Placement& at) { return {1.0 * at.left, at.scale_x(), at.image.width, at.tensor.width}; }
  static Axis down(const Placement& at) { return {1.0 * at.top, at.scale_y(), at.image.height, at.tensor.height}; }

  double to_image(double position) const { return (position - origin) / scale; }
  /// fmax also turns a NaN into 0.
  float within_image(double position) const {
    return static_cast<float>(std::fmin(std::fmax(to_image(position), 0), image_size));
  }
};

/// A stretched rectangle is a parallelogram, of which this keeps the centre, the sides and the first side's direction.
void move_oriented(Detection& box, const Axis& across, const Axis& down) {
  const double x = across.to_image((box.left + box.right) / 2);
  const double y = down.to_image((box.top + box.bottom) / 2);
  const double cosine = std::cos(*box.angle);
  const double sine = std::sin(*box.angle);
  const double half_width = (box.right - box.left) / 2 * std::hypot(cosine / across.scale, sine / down.scale);
  const double half_height = (box.bottom - box.top) / 2 * std::hypot(sine / across.scale, cosine / down.scale);
  box.left = static_cast<float>(x - half_width);
  box.right = static_cast<float>(x + half_width);
  box.top = static_cast<float>(y - half_height);
  box.bottom = static_cast<float>(y + half_height);
  box.angle = static_cast<float>(std::atan2(sine / down.scale, cosine / across.scale));
}

/// The two cells that a position lies between, with their weights. A cell's centre is at its number plus a half.
std::array<std::pair<int, double>, 2> neighbours(double position, int first, int end) {
  const double place = std::fmin(std::fmax(position - 0.5, first), end - 1);
  const auto low = static_cast<int>(place);
  return {{{low, low + 1 - place}, {std::min(low + 1, end - 1), place - low}}};
}

/// Ultralytics enlarges a plane until the image's edges fall between cells, cuts the padding off, and resizes the rest.
int enlargement(const MaskPlane& plane, const Placement& at) {
  const int stride = at.tensor.width / plane.size.width;
  const bool divides = stride * plane.size.width == at.tensor.width && stride * plane.size.height == at.tensor.height;
  if (plane.span != MaskPlane::Span::input_within_box || !divides) return 1;
  return stride / std::gcd(std::gcd(stride, std::gcd(at.left, at.top)), std::gcd(at.resized.width, at.resized.height));
}

/// The image's pixels along one axis that a mask may cover, each as a weighted sum of the plane's cells.
struct Sampling {
  struct Taps {
    std::array<int, 4> cells;
    std::array<float, 4> weights;

    float of(const float* values) const {
      float sum = 0;
      for (std::size_t i = 0; i < cells.size(); ++i) sum += weights[i] * values[cells[i]];
      return sum;
    }
  };

  /// The object's box reaches from `from` to `to` in the input.
  Sampling(const Axis& axis, int cells, int zoom, MaskPlane::Span span, double from, double to) {
    const bool of_box = span == MaskPlane::Span::box;
    const double start = of_box ? from : 0;
    const double per_pixel = zoom * cells / (of_box ? to - from : axis.input_size);
    const auto place_of = [&](double pixel) { return (pixel * axis.scale + axis.origin - start) * per_pixel; };
    const int first_cell = of_box ? 0 : std::clamp<int>(std::lround(place_of(0)), 0, zoom * cells - 1);
    const int end_cell =
        of_box ? cells : std::clamp<int>(std::lround(place_of(axis.image_size)), first_cell + 1, zoom * cells);

    if (span == MaskPlane::Span::input) std::tie(from, to) = std::pair(0, axis.input_size);
    // Ultralytics asks whether a pixel's corner is in the box, and the others ask it of its centre.
    const float shift = span == MaskPlane::Span::input_within_box ? 0 : 0.5F;
    first = static_cast<int>(std::ceil(axis.within_image(from) - shift));
    const auto end = static_cast<int>(std::ceil(axis.within_image(to) - shift));
    for (int pixel = first; pixel < end; ++pixel) {
      Taps& taps = all.emplace_back();
      for (int i = 0; const auto& [enlarged, share] : neighbours(place_of(pixel + 0.5), first_cell, end_cell)) {
        for (const auto& [cell, weight] : neighbours((enlarged + 0.5) / zoom, 0, cells)) {
          taps.cells[i] = cell;
          taps.weights[i++] = static_cast<float>(share * weight);
        }
      }
    }
  }

  int first = 0;
  std::vector<Taps> all;
};

void extend(Mask& mask, bool inside, std::int64_t count) {
  if (count == 0) return;
  if ((mask.runs.size() % 2 == 0) != inside) mask.runs.push_back(0);
  mask.runs.back() += count;
}

}  // namespace

void move_to_image(Detection& object, const Placement& at) {
  const Axis across = Axis::across(at);
  const Axis down = Axis::down(at);
  for (Keypoint& point : object.keypoints)
    point = {across.within_image(point.x), down.within_image(point.y), point.score};
  if (object.angle) return move_oriented(object, across, down);
  for (float* x : {&object.left, &object.right}) *x = across.within_image(*x);
  for (float* y : {&object.top, &object.bottom}) *y = down.within_image(*y);
}

Mask mask_in_image(const MaskPlane& plane, const Detection& object, const Placement& at) {
  const int zoom = enlargement(plane, at);
  const Sampling columns(Axis::across(at), plane.size.width, zoom, plane.span, object.left, object.right);
  const Sampling rows(Axis::down(at), plane.size.height, zoom, plane.span, object.top, object.bottom);
  const std::int64_t height = at.image.height;
  Mask mask{at.image.width, at.image.height, {0}};
  extend(mask, false, columns.first * height);
  std::vector<float> column(plane.size.height);
  for (const auto& x : columns.all) {
    for (std::size_t y = 0; y < column.size(); ++y) column[y] = x.of(&plane.values[y * plane.size.width]);
    extend(mask, false, rows.first);
    for (const auto& y : rows.all) extend(mask, y.of(column.data()) > plane.threshold, 1);
    extend(mask, false, height - rows.first - std::ssize(rows.all));
  }
  extend(mask, false, (mask.width - columns.first - std::ssize(columns.all)) * height);
  return mask;
}

std::vector<std::uint8_t> Mask::pixels() const {
  std::vector<std::uint8_t> all(std::int64_t{width} * height);
  std::int64_t start = 0;
  for (std::size_t i = 0; i < runs.size(); start += runs[i++]) {
    const std::int64_t end = std::min(start + runs[i], std::ssize(all));
    for (std::int64_t at = start; i % 2 == 1 && at < end; ++at) all[at % height * width + at / height] = 1;
  }
  return all;
}

std::array<std::array<float, 2>, 4> corners_of(const Detection& object) {
  const auto [left, top, right, bottom] = Box{object.left, object.top, object.right, object.bottom};
  std::array<std::array<float, 2>, 4> corners = {{{left, top}, {right, top}, {right, bottom}, {left, bottom}}};
  if (!object.angle) return corners;
  const float cosine = std::cos(*object.angle);
  const float sine = std::sin(*object.angle);
  for (auto& [x, y] : corners) {
    const float dx = x - (left + right) / 2;
    const float dy = y - (top + bottom) / 2;
    x += dx * (cosine - 1) - dy * sine;
    y += dx * sine + dy * (cosine - 1);
  }
  return corners;
}

Box upright_box(const Detection& object) {
  if (!object.angle) return {object.left, object.top, object.right - object.left, object.bottom - object.top};
  const auto [a, b, c, d] = corners_of(object);
  const auto [left, right] = std::minmax({a[0], b[0], c[0], d[0]});
  const auto [top, bottom] = std::minmax({a[1], b[1], c[1], d[1]});
  return {left, top, right - left, bottom - top};
}

}  // namespace anybatch
