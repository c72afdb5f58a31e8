#pragma once

#include <array>
#include <functional>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "anybatch/detect.hpp"
#include "anybatch/error.hpp"
#include "engine/ultralytics.hpp"

// Reading the outputs of detectors.
namespace anybatch {

constexpr std::array<std::string_view, 12> head_names = {"auto",  "yolov5", "yolov8",         "yolo11",
                                                         "yolox", "rows",   "detr",           "rtdetr",
                                                         "ssd",   "boxes",  "relative_boxes", "tensorflow"};

/// What one image gave, and all that is known of how to read it.
struct HeadOutputs {
  std::vector<Outputs::Entry> row;  ///< Without the batch axis.
  Extent input;
  /// The size that the model was told to scale its boxes to, if it takes one.
  std::optional<Extent> told_size;
  const DetectOptions& options;
  const engine::UltralyticsExport& exported;

  bool is_named() const { return options.head != "auto"; }
  /// Whether the options leave room for one of these heads.
  bool may_be(std::initializer_list<std::string_view> heads) const;
  /// The output of this name, or null. TensorFlow's `:0` does not count.
  const Tensor* find(std::string_view name) const;

  Error unreadable(std::string_view problem, std::string hint) const;
  Error ambiguous(std::string_view one, std::string_view other, std::string_view doubt) const;
};

/// An object's mask as the model gives it.
struct MaskPlane {
  enum class Span : std::uint8_t { box, input, input_within_box };

  std::vector<float> values;
  Extent size;
  Span span = Span::input;
  float threshold = 0;  ///< What lies above is inside.
};

/// Boxes that reach the score threshold, in the pixels of the model's input.
struct Candidates {
  std::vector<Detection> objects;
  bool needs_nms = false;
  int classes = 0;  ///< 0 if the outputs do not tell.
  /// By an object's anchor, so that only those that are kept cost anything. Unset if the model has none.
  std::function<std::vector<Keypoint>(std::int64_t)> keypoints;
  std::function<MaskPlane(std::int64_t)> mask;
};

/// Throws unless the outputs fit exactly one head among those that the options allow.
Candidates read_head(const HeadOutputs& outputs);

// The families of heads. Each gives nothing for outputs that are not its own.

/// Finished boxes, their scores and their classes, each in an output of its own.
std::optional<Candidates> read_lists(const HeadOutputs& outputs);
/// An output of boxes, and one with each box's score for every class.
std::optional<Candidates> read_pair(const HeadOutputs& outputs);
/// One output that holds both.
std::optional<Candidates> read_table(const HeadOutputs& outputs);

// What the families share.

/// Without those leading axes of size 1 that it has beyond `rank`.
Shape squeezed(Shape shape, std::size_t rank);
/// As f32, and squeezed.
Tensor floats_of(const Tensor& tensor, std::size_t rank);
bool mentions(std::string_view name, std::initializer_list<std::string_view> words);
/// Whether a number could be that of a class.
bool is_class(float value);
bool is_probability(float value);
/// Whether coordinates that reach no further than `largest` run from 0 to 1.
constexpr bool is_relative(float largest) { return largest < 2; }

enum class BoxForm : std::uint8_t { corners, corners_y_first, centre_and_size };
using Box = std::array<float, 4>;

/// Turns a head's four numbers into an object in the input's pixels.
struct BoxReader {
  BoxForm form = BoxForm::corners;
  float scale_x = 1;
  float scale_y = 1;

  static BoxReader relative(BoxForm form, Extent input);
  Detection operator()(Box box, float score, std::int64_t class_index, std::int64_t anchor) const;
};

/// Reads masks out of f32 [anchors, ..., height, width].
std::function<MaskPlane(std::int64_t)> mask_reader(const Tensor& planes, MaskPlane::Span span, float threshold);

}  // namespace anybatch
