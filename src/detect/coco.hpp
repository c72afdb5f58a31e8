#pragma once

#include <string>

#include "anybatch/detect.hpp"

// The conventions of COCO's files.
namespace anybatch {

constexpr int coco_classes = 80;

/// COCO numbers its 80 classes from 1 to 90, with gaps.
int coco_category(int class_index);

/// A mask's runs in the compressed form that pycocotools calls `counts`.
std::string coco_counts(const Mask& mask);

}  // namespace anybatch
