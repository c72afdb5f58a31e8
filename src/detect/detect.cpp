#include "anybatch/detect.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "base/error.hpp"
#include "base/threads.hpp"
#include "detect/heads.hpp"
#include "engine/feed.hpp"
#include "engine/runtime.hpp"

namespace anybatch {
namespace {

float area(float left, float top, float right, float bottom) {
  return std::max(right - left, 0.0F) * std::max(bottom - top, 0.0F);
}

bool overlap(const Detection& a, const Detection& b, float iou_threshold) {
  const float shared =
      area(std::max(a.left, b.left), std::max(a.top, b.top), std::min(a.right, b.right), std::min(a.bottom, b.bottom));
  return shared >
         iou_threshold * (area(a.left, a.top, a.right, a.bottom) + area(b.left, b.top, b.right, b.bottom) - shared);
}

Detection in_image(Detection box, const Placement& at) {
  // fmax also turns a NaN into 0.
  const auto move = [](float& position, int origin, double scale, int size) {
    position = static_cast<float>(std::fmin(std::fmax((position - static_cast<double>(origin)) / scale, 0), size));
  };
  for (float* x : {&box.left, &box.right}) move(*x, at.left, at.scale_x(), at.image.width);
  for (float* y : {&box.top, &box.bottom}) move(*y, at.top, at.scale_y(), at.image.height);
  return box;
}

}  // namespace

void check(const DetectOptions& options) {
  if (std::ranges::count(head_names, options.head) == 0) {
    throw Error(ErrorKind::bad_option, fmt::format("detect: there is no head '{}'", options.head),
                fmt::format("the heads are {}", fmt::join(head_names, ", ")));
  }
  for (const float threshold : {options.score_threshold, options.iou_threshold}) {
    if (threshold >= 0 && threshold <= 1) continue;
    throw Error(ErrorKind::bad_option, fmt::format("detect: the threshold {} does not lie between 0 and 1", threshold));
  }
  if (options.max_detections < 0 || options.classes < 0) {
    throw Error(ErrorKind::bad_option, "detect: max_detections and classes cannot be negative");
  }
}

std::vector<Detection> select_boxes(Candidates candidates, const Placement& at, const DetectOptions& options) {
  std::ranges::stable_sort(candidates.boxes, std::greater(), &Detection::score);
  std::vector<Detection> kept;
  for (const Detection& box : candidates.boxes) {
    if (std::ssize(kept) == options.max_detections) break;
    const auto beats = [&](const Detection& better) {
      return better.class_index == box.class_index && overlap(better, box, options.iou_threshold);
    };
    if (candidates.suppressed || std::ranges::none_of(kept, beats)) kept.push_back(box);
  }
  for (Detection& box : kept) box = in_image(box, at);
  return kept;
}

std::vector<std::vector<Detection>> detect(const Engine& engine, const std::vector<Image>& images,
                                           const DetectOptions& options, const Listener& listener) {
  check(options);
  if (images.empty()) return {};
  const Outputs outputs = engine.run({{"", images}}, listener);
  // The run has refused an engine with more inputs, or with no preprocess.
  const engine::Runtime& runtime = engine::Runtime::of(engine);
  const InputSlot slot = engine::slot_of(engine.inputs().at(0));
  const Preprocessor preprocessor(runtime.preprocess().value(), slot.dtype, slot.sample);
  std::vector<std::vector<Detection>> objects(images.size());
  runtime.with_own_threads([&] {
    parallel_for(std::ssize(images), [&](std::int64_t i) {
      const Placement at = preprocessor.place(images[i]);
      objects[i] = select_boxes(read_head(engine::row_of(engine, outputs, i), at.tensor, options), at, options);
    });
  });
  return objects;
}

}  // namespace anybatch
