#include "detect/suppress.hpp"

#include <algorithm>
#include <cmath>
#include <map>

#include "interpreter/nms.hpp"

namespace anybatch {
namespace {

using OneClass = std::vector<const Detection*>;

std::vector<int64_t> upright_survivors(const OneClass& objects, const DetectOptions& options) {
  std::vector<float> boxes;
  std::vector<float> scores;
  for (const Detection* object : objects) {
    boxes.insert(boxes.end(), {object->left, object->top, object->right, object->bottom});
    scores.push_back(object->score);
  }
  return nms_survivors({.limit = options.max_detections, .most_overlap = options.iou_threshold}, boxes, scores, scores);
}

/// The normal distribution with the mean and covariance of an oriented box.
struct Gaussian {
  explicit Gaussian(const Detection& box) : x((box.left + box.right) / 2), y((box.top + box.bottom) / 2) {
    const double along = std::pow(box.right - box.left, 2) / 12;
    const double across = std::pow(box.bottom - box.top, 2) / 12;
    const double cosine = std::cos(*box.angle);
    const double sine = std::sin(*box.angle);
    xx = along * cosine * cosine + across * sine * sine;
    yy = along * sine * sine + across * cosine * cosine;
    xy = (along - across) * cosine * sine;
    root_determinant = std::sqrt(along * across);
  }

  double x, y, xx, yy, xy, root_determinant;
};

/// ProbIoU: one less the Hellinger distance.
double overlap(const Gaussian& a, const Gaussian& b) {
  const double xx = a.xx + b.xx;
  const double yy = a.yy + b.yy;
  const double xy = a.xy + b.xy;
  const double dx = a.x - b.x;
  const double dy = a.y - b.y;
  const double determinant = xx * yy - xy * xy;
  const double apart = (xx * dy * dy + yy * dx * dx - 2 * xy * dx * dy) / (4 * determinant);
  const double shared = std::exp(-apart) * std::sqrt(4 * a.root_determinant * b.root_determinant / determinant);
  return 1 - std::sqrt(std::max(1 - shared, 0.0));
}

/// By the rule that these models are validated with, under which a box that is dropped still suppresses others.
std::vector<int64_t> oriented_survivors(const OneClass& objects, const DetectOptions& options) {
  std::vector<int64_t> survivors;
  std::vector<Gaussian> better;
  for (int64_t i = 0; i < std::ssize(objects) && std::ssize(survivors) < options.max_detections; ++i) {
    const Gaussian own(*objects[i]);
    const auto suppresses = [&](const Gaussian& other) { return overlap(other, own) > options.iou_threshold; };
    if (std::ranges::none_of(better, suppresses)) survivors.push_back(i);
    better.push_back(own);
  }
  return survivors;
}

}  // namespace

std::vector<Detection> suppress(std::vector<Detection> objects, const DetectOptions& options) {
  std::map<int, OneClass> by_class;
  for (const Detection& object : objects) by_class[object.class_index].push_back(&object);
  std::vector<int64_t> places;
  for (const auto& [class_index, rivals] : by_class) {
    const auto survivors = rivals.front()->angle ? oriented_survivors : upright_survivors;
    for (const int64_t i : survivors(rivals, options)) places.push_back(rivals[i] - objects.data());
  }
  std::ranges::sort(places);
  std::vector<Detection> kept(places.size());
  std::ranges::transform(places, kept.begin(), [&](int64_t i) { return std::move(objects[i]); });
  return kept;
}

}  // namespace anybatch
