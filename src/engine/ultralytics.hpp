#pragma once

#include <optional>
#include <string>
#include <vector>

#include "data/images/preprocess.hpp"
#include "onnx/metadata.hpp"

namespace anybatch::engine {

/// What the exporters of Ultralytics write into a model's metadata. Whatever is absent or unreadable stays unset.
struct UltralyticsExport {
  std::string task;  ///< Such as "detect", "segment", "pose", "obb" or "classify".
  bool is_rtdetr = false;
  bool is_end_to_end = false;      ///< The model picks its own boxes, with NMS or without.
  std::vector<std::string> names;  ///< By class.
  std::optional<Extent> size;
  int keypoints = 0;
  int keypoint_fields = 0;  ///< 2, or 3 with a score.
};

UltralyticsExport read_ultralytics(const onnx::Metadata& metadata);

/// The `preprocess` option `given`, with what it leaves open taken from the model's metadata.
std::optional<Preprocess> preprocess_for(const onnx::Model& model, const std::string& given);

}  // namespace anybatch::engine
