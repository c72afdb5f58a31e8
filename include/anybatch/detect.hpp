#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "anybatch/engine.hpp"

namespace anybatch {

struct DetectOptions {
  /// What the model's outputs are: "yolov5", "yolov8" (also YOLO11), "yolox", "rows", "detr", "rtdetr", "ssd", "boxes",
  /// "relative_boxes" or "tensorflow", as docs/detection.md describes them. "auto" refuses where it cannot tell.
  std::string head = "auto";
  /// The lowest score that is kept.
  float score_threshold = 0.25F;
  /// Of two boxes of one class that overlap by more, the one with the lower score is dropped.
  float iou_threshold = 0.45F;
  int max_detections = 300;
  /// How many classes there are, where keypoints or an angle follow their scores; 0 to read it from the model.
  int classes = 0;
};

struct Keypoint {
  float x = 0;
  float y = 0;
  float score = 1;  ///< 1 if the model gives none.
};

/// The pixels of an image that an object covers.
struct Mask {
  int width = 0;  ///< Of the whole image.
  int height = 0;
  /// As in COCO: down one column after another, the numbers of pixels that are outside and inside by turns.
  std::vector<std::uint32_t> runs;

  /// Row after row, 1 inside the object and 0 outside.
  std::vector<std::uint8_t> pixels() const;
};

/// An object, in the pixels of the image as it was given.
struct Detection {
  float left = 0;
  float top = 0;
  float right = 0;
  float bottom = 0;
  float score = 0;
  int class_index = 0;
  /// Which row of the model's output it came from.
  std::int64_t anchor = 0;
  /// The name of its class, if the model's metadata has one.
  std::string label;
  /// Of an oriented box, in radians: the box above is turned this far about its centre, clockwise on the screen.
  std::optional<float> angle;
  std::vector<Keypoint> keypoints;
  std::optional<Mask> mask;
};

/// Runs a detector and gives each image's objects, the best first. The engine needs the `preprocess` option, unless
/// the model's metadata tells it.
std::vector<std::vector<Detection>> detect(const Engine& engine, const std::vector<Image>& images,
                                           const DetectOptions& options = {}, const Listener& listener = {});

}  // namespace anybatch
