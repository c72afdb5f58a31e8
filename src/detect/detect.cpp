#include "anybatch/detect.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "base/error.hpp"
#include "base/system/threads.hpp"
#include "batching/feed.hpp"
#include "batching/image_list.hpp"
#include "detect/heads.hpp"
#include "engine/access.hpp"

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

Preprocessor preprocessor_of(const Engine& engine) {
  const std::optional<Preprocess>& preprocess = engine::preprocess_of(engine);
  if (engine.inputs().size() != 1) {
    throw Error(ErrorKind::bad_input,
                fmt::format("detect gives only images, but the model has {} inputs", engine.inputs().size()),
                "run it with each input by name");
  }
  if (!preprocess) {
    throw Error(ErrorKind::bad_input, "detect: the engine does not know how the model wants its images",
                "set preprocess, such as to yolo");
  }
  const InputSlot slot = engine::slot_of(engine.inputs().front());
  try {
    return {*preprocess, slot.dtype, slot.sample};
  } catch (const Error& error) {
    throw error.within(fmt::format("input '{}'", slot.name));
  }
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
  const Preprocessor preprocessor = preprocessor_of(engine);
  const std::int64_t each = engine::images_at_a_time(engine.inputs().front(), *engine::preprocess_of(engine));
  std::vector<std::vector<Detection>> objects(images.size());
  for (std::int64_t first = 0; first < std::ssize(images); first += each) {
    listener.progress("detecting", first, std::ssize(images));
    std::vector<Placement> placements(std::min(each, std::ssize(images) - first));
    const auto prepare = [&](std::int64_t i) {
      const Image image = images[first + i].decoded();
      placements[i] = preprocessor.place(image);
      return preprocessor.prepare(image);
    };
    std::vector<Tensor> tensors;
    engine::with_threads_of(
        engine, [&] { tensors = resample_in_parallel(std::ssize(placements), prepare, engine::resampler_of(engine)); });
    const Outputs outputs = engine.run({{"", std::vector<TensorView>(tensors.begin(), tensors.end())}}, listener);
    engine::with_threads_of(engine, [&] {
      parallel_for(std::ssize(placements), [&](std::int64_t i) {
        const Placement& at = placements[i];
        objects[first + i] =
            select_boxes(read_head(engine::row_of(engine, outputs, i), at.tensor, options), at, options);
      });
    });
  }
  return objects;
}

}  // namespace anybatch
