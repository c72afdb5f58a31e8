#include "detect/decoder.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "base/error.hpp"
#include "batching/feed.hpp"
#include "data/image_facts.hpp"
#include "detect/geometry.hpp"
#include "detect/suppress.hpp"

namespace anybatch {
namespace {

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

}  // namespace

Decoder::Decoder(const Engine& engine, DetectOptions options, bool with_masks)
    : options_(std::move(options)), with_masks_(with_masks), exported_(engine::read_ultralytics(engine.metadata())) {
  check(options_);
  for (std::size_t i = 0; i < engine.inputs().size(); ++i) {
    if (takes_image_size(engine::slot_of(engine.inputs()[i]))) size_input_ = i;
  }
}

Found Decoder::decode(std::vector<Outputs::Entry> row, const Sample& sample) const {
  if (!sample.placement) throw Error(ErrorKind::bad_option, "detection needs images, not arrays");
  const Placement& at = *sample.placement;
  HeadOutputs outputs{std::move(row), at.tensor, std::nullopt, options_, exported_};
  if (size_input_) outputs.told_size = image_size_in(sample.tensors.at(*size_input_));
  Candidates candidates = read_head(outputs);

  std::vector<Detection>& objects = candidates.objects;
  std::ranges::stable_sort(objects, std::greater(), &Detection::score);
  if (candidates.needs_nms) objects = suppress(std::move(objects), options_);
  if (std::ssize(objects) > options_.max_detections) objects.resize(options_.max_detections);

  const auto named = static_cast<int>(exported_.names.size());
  Found found{.classes = candidates.classes > 0 ? candidates.classes : options_.classes > 0 ? options_.classes : named};
  for (Detection& object : objects) {
    if (candidates.keypoints) object.keypoints = candidates.keypoints(object.anchor);
    if (candidates.mask && with_masks_) object.mask = mask_in_image(candidates.mask(object.anchor), object, at);
    // The predictor of Ultralytics drops an object that covers no pixel.
    if (object.mask && object.mask->runs.size() == 1 && exported_.task == "segment") continue;
    move_to_image(object, at);
    // Names that are not one for each class are those of another model, from before an edit.
    if (found.classes == named && object.class_index >= 0 && object.class_index < named)
      object.label = exported_.names[object.class_index];
    found.objects.push_back(std::move(object));
  }
  return found;
}

}  // namespace anybatch
