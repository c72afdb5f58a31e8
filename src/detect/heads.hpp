#pragma once

#include <array>
#include <string_view>
#include <vector>

#include "anybatch/detect.hpp"
#include "data/images/preprocess.hpp"

// Reading the outputs of detectors.
namespace anybatch {

constexpr std::array<std::string_view, 8> head_names = {"auto",  "yolov5", "yolov8",         "yolo11",
                                                        "yolox", "boxes",  "relative_boxes", "tensorflow"};

void check(const DetectOptions& options);

/// Boxes that reach the score threshold, in the pixels of the model's input.
struct Candidates {
  std::vector<Detection> boxes;
  bool suppressed = false;  ///< The model has done its own NMS.
  int classes = 0;          ///< 0 if the outputs do not tell.
};

/// `row` holds one sample's outputs, without their batch axis, for an input of size `input`.
Candidates read_head(const std::vector<Outputs::Entry>& row, Extent input, const DetectOptions& options);

/// The boxes that survive suppression, the best first, moved to the pixels of the image that lay `at`.
std::vector<Detection> select_boxes(Candidates candidates, const Placement& at, const DetectOptions& options);

}  // namespace anybatch
