#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "anybatch/engine.hpp"

namespace anybatch {

struct DetectOptions {
  /// What the model's outputs are. A bare head, which is decoded and suppressed: "yolov5", "yolov8" (also YOLO11) or
  /// "yolox". Finished boxes with their count, scores and classes: "boxes" (x, y in the input's pixels),
  /// "relative_boxes" (x, y from 0 to 1) or "tensorflow" (y, x from 0 to 1). "auto" refuses where it cannot tell.
  std::string head = "auto";
  /// The lowest score that is kept.
  float score_threshold = 0.25F;
  /// Of two boxes of one class that overlap by more, the one with the lower score is dropped.
  float iou_threshold = 0.45F;
  int max_detections = 300;
  /// How many classes there are, where keypoints follow their scores; 0 to read it from the outputs.
  int classes = 0;
};

/// An object, in the pixels of the image as it was given.
struct Detection {
  float left = 0;
  float top = 0;
  float right = 0;
  float bottom = 0;
  float score = 0;
  int class_index = 0;
  /// Which row of the model's output it came from, for reading masks or keypoints there.
  std::int64_t anchor = 0;
};

/// Runs a detector, whose engine has the `preprocess` option, and gives each image's objects, the best first.
std::vector<std::vector<Detection>> detect(const Engine& engine, const std::vector<Image>& images,
                                           const DetectOptions& options = {}, const Listener& listener = {});

}  // namespace anybatch
