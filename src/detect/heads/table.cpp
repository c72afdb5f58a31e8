#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "base/dtype.hpp"
#include "base/shape.hpp"
#include "detect/heads/head.hpp"

// The heads of YOLO, and that of Ultralytics' RT-DETR.
namespace anybatch {
namespace {

/// The grids of a YOLO head: strides 8, 16, 32, and 64 in the models for large images.
struct Grid {
  int stride;
  int64_t columns;
  int64_t cells;
};

/// Empty unless `count` is `per_cell` for each of their cells.
std::vector<Grid> grids_with(int64_t count, int per_cell, Extent input) {
  std::vector<Grid> grids;
  for (int stride = 8; stride <= 64 && count > 0; stride *= 2) {
    const int64_t columns = ceil_div(input.width, stride);
    grids.push_back({stride, columns, columns * ceil_div(input.height, stride)});
    count -= per_cell * grids.back().cells;
  }
  return count == 0 ? grids : std::vector<Grid>();
}

/// From an offset in the anchor's cell and the logarithm of a size, both in strides, to pixels.
Box decode_yolox(Box box, int64_t anchor, const std::vector<Grid>& grids) {
  auto grid = grids.begin();
  for (; anchor >= grid->cells; ++grid) anchor -= grid->cells;
  const int64_t line = anchor / grid->columns;
  box = {box[0] + static_cast<float>(anchor % grid->columns), box[1] + static_cast<float>(line), std::exp(box[2]),
         std::exp(box[3])};
  for (float& length : box) length *= static_cast<float>(grid->stride);
  return box;
}

/// For each anchor a box, then what tells its score and class, then perhaps mask weights, keypoints or an angle.
class Table {
 public:
  Table(Tensor tensor, bool anchors_last)
      : tensor_(std::move(tensor)), values_(tensor_.values<float>()), anchors_last_(anchors_last) {}

  bool anchors_last() const { return anchors_last_; }
  int64_t anchors() const { return tensor_.shape()[anchors_last_ ? 1 : 0]; }
  int64_t fields() const { return tensor_.shape()[anchors_last_ ? 0 : 1]; }
  float at(int64_t anchor, int64_t field) const {
    return values_[anchors_last_ ? field * anchors() + anchor : anchor * fields() + field];
  }
  Box box(int64_t anchor) const { return {at(anchor, 0), at(anchor, 1), at(anchor, 2), at(anchor, 3)}; }

  template <class Test>
  bool all_in(int64_t field, const Test& test) const {
    for (int64_t anchor = 0; anchor < anchors(); ++anchor) {
      if (!test(at(anchor, field))) return false;
    }
    return true;
  }

 private:
  Tensor tensor_;
  std::span<const float> values_;
  bool anchors_last_;
};

/// What the last fields of a table are.
struct Extras {
  std::optional<Tensor> prototypes;  ///< [weights, height, width]: a mask is a weighted sum of these.
  int64_t keypoints = 0;
  int64_t keypoint_fields = 3;
  bool has_angle = false;

  int64_t fields() const { return prototypes ? prototypes->shape()[0] : has_angle ? 1 : keypoints * keypoint_fields; }
};

Extras declared_extras(const HeadOutputs& outputs) {
  const engine::UltralyticsExport& exported = outputs.exported;
  if (exported.task == "obb") return {.has_angle = true};
  if (exported.keypoints > 0) return {.keypoints = exported.keypoints, .keypoint_fields = exported.keypoint_fields};
  for (const auto& [name, tensor] : outputs.row) {
    if (outputs.row.size() != 2 || tensor.size() == 0) break;
    if (const Shape shape = squeezed(tensor.shape(), 3); shape.size() == 3 && shape[0] > 1)
      return {floats_of(tensor, 3)};
  }
  return {};
}

/// Where no metadata tells what the fields from `first` on are.
Extras extras_from(int64_t first, const Table& table) {
  const int64_t left = table.fields() - first;
  if (left == 1) return {.has_angle = true};
  if (left % 3 != 0) return {};
  for (int64_t score = first + 2; score < table.fields(); score += 3) {
    if (!table.all_in(score, is_probability)) return {};
  }
  return {.keypoints = left / 3};
}

void add_extras(const Extras& extras, const Table& table, Candidates& candidates) {
  const int64_t first = table.fields() - extras.fields();
  if (extras.has_angle) {
    for (Detection& object : candidates.objects) object.angle = table.at(object.anchor, first);
  } else if (extras.prototypes) {
    candidates.mask = [table, first, prototypes = *extras.prototypes](int64_t anchor) {
      const Shape& shape = prototypes.shape();
      MaskPlane plane{std::vector<float>(shape[1] * shape[2]),
                      {static_cast<int>(shape[1]), static_cast<int>(shape[2])},
                      MaskPlane::Span::input_within_box};
      const float* next = prototypes.values<float>().data();
      for (int64_t field = first; field < table.fields(); ++field) {
        const float weight = table.at(anchor, field);
        for (float& value : plane.values) value += weight * *next++;
      }
      return plane;
    };
  } else if (extras.keypoints > 0) {
    candidates.keypoints = [table, first, step = extras.keypoint_fields](int64_t anchor) {
      std::vector<Keypoint> keypoints;
      for (int64_t x = first; x < table.fields(); x += step)
        keypoints.push_back({table.at(anchor, x), table.at(anchor, x + 1), step > 2 ? table.at(anchor, x + 2) : 1});
      return keypoints;
    };
  }
}

constexpr int64_t score_field = 4;
constexpr int64_t class_field = 5;
constexpr int64_t fields_of_a_row = 6;

bool has_score_and_class(const Table& table, const Extras& extras) {
  return table.fields() == fields_of_a_row + extras.fields() && table.all_in(score_field, is_probability) &&
         table.all_in(class_field, is_class);
}

/// Corners come in order, where most anchors' sizes are smaller than their centres' coordinates.
bool has_corners_in_pixels(const Table& table) {
  int64_t in_order = 0;
  float largest = 0;
  for (int64_t anchor = 0; anchor < table.anchors(); ++anchor) {
    const auto [left, top, right, bottom] = table.box(anchor);
    in_order += left <= right && top <= bottom ? 1 : 0;
    largest = std::max({largest, right, bottom});
  }
  return 10 * in_order >= 9 * table.anchors() && (largest == 0 || !is_relative(largest));
}

/// Empty if it is of no certain kind.
std::string_view recognise(const Tensor& tensor, const Extras& extras, const HeadOutputs& outputs) {
  const engine::UltralyticsExport& exported = outputs.exported;
  if (exported.is_rtdetr) return "rtdetr";
  const Table as_rows(tensor, false);
  const bool may_be_rows = has_score_and_class(as_rows, extras);
  if (may_be_rows && exported.is_end_to_end) return "rows";
  const bool is_rows = may_be_rows && (extras.has_angle || has_corners_in_pixels(as_rows));
  if (!exported.task.empty() && !is_rows && tensor.shape()[0] == 4 + std::ssize(exported.names) + extras.fields()) {
    return "yolov8";
  }

  const Table table(tensor, tensor.shape()[0] < tensor.shape()[1]);
  const bool one_per_cell = !grids_with(table.anchors(), 1, outputs.input).empty();
  const bool three_per_cell = !grids_with(table.anchors(), 3, outputs.input).empty() && !table.anchors_last();
  if (is_rows && three_per_cell) throw outputs.ambiguous("rows", "yolov5", "the boxes are corners with a class");
  if (is_rows) return "rows";
  if (three_per_cell) return "yolov5";
  if (!one_per_cell) return "";
  if (table.anchors_last()) return "yolov8";
  // The offsets of an undecoded YOLOX head are small numbers, where pixels span the input.
  const auto is_offset = [&](float x) { return !(std::abs(x) > static_cast<float>(outputs.input.width) / 2); };
  if (table.all_in(0, is_offset)) return "yolox";
  throw outputs.ambiguous("yolov5", "yolov8", "an objectness comes before the scores");
}

std::optional<Candidates> read_rows(const Table& table, Extras extras, BoxReader reader, const HeadOutputs& outputs) {
  if (table.fields() < fields_of_a_row + extras.fields()) return std::nullopt;
  if (extras.fields() == 0) extras = extras_from(fields_of_a_row, table);
  if (extras.has_angle) reader.form = BoxForm::centre_and_size;
  Candidates candidates;
  for (int64_t row = 0; row < table.anchors(); ++row) {
    const float score = table.at(row, score_field);
    if (!(score >= outputs.options.score_threshold)) continue;
    if (!is_probability(score) || !is_class(table.at(row, class_field))) return std::nullopt;
    candidates.objects.push_back(reader(table.box(row), score, static_cast<int>(table.at(row, class_field)), row));
  }
  add_extras(extras, table, candidates);
  return candidates;
}

/// Each anchor counts for its best class.
std::optional<Candidates> read_anchors(const Table& table, Extras extras, std::string_view head,
                                       const BoxReader& reader, const HeadOutputs& outputs) {
  const DetectOptions& options = outputs.options;
  const std::vector<Grid> grids = grids_with(table.anchors(), 1, outputs.input);
  const bool has_objectness = head == "yolov5" || head == "yolox";
  const int64_t first_class = has_objectness ? 5 : 4;
  const int64_t end = options.classes > 0 ? first_class + options.classes : table.fields() - extras.fields();
  if ((head == "yolox" && grids.empty()) || end <= first_class || end > table.fields()) return std::nullopt;
  if (extras.fields() == 0 || end + extras.fields() > table.fields()) extras = extras_from(end, table);

  Candidates candidates{.needs_nms = head != "rtdetr", .classes = static_cast<int>(end - first_class)};
  for (int64_t anchor = 0; anchor < table.anchors(); ++anchor) {
    const float objectness = has_objectness ? table.at(anchor, 4) : 1;
    if (objectness < options.score_threshold) continue;
    int64_t best = first_class;
    for (int64_t i = first_class + 1; i < end; ++i) best = table.at(anchor, i) > table.at(anchor, best) ? i : best;
    const float score = objectness * table.at(anchor, best);
    // An angle would be the last field, and may never exceed 1.
    for (const float value : {score, table.at(anchor, end - 1)}) {
      if (is_probability(value)) continue;
      throw outputs.unreadable(
          fmt::format("a score is {}, which is no probability", value),
          "export the head with its sigmoids; if keypoints or an angle follow the scores, give the number of classes");
    }
    if (!(score >= options.score_threshold)) continue;
    const Box box = head == "yolox" ? decode_yolox(table.box(anchor), anchor, grids) : table.box(anchor);
    candidates.objects.push_back(reader(box, score, best - first_class, anchor));
  }
  add_extras(extras, table, candidates);
  return candidates;
}

}  // namespace

std::optional<Candidates> read_table(const HeadOutputs& outputs) {
  if (!outputs.may_be({"yolov5", "yolov8", "yolo11", "yolox", "rows", "rtdetr"})) return std::nullopt;
  const auto found = std::ranges::find_if(outputs.row, [](const Outputs::Entry& output) {
    return is_float(output.second.dtype()) && squeezed(output.second.shape(), 2).size() == 2;
  });
  // It comes first, but for its prototypes.
  if (found == outputs.row.end() || (found != outputs.row.begin() && outputs.row.size() > 2)) return std::nullopt;
  const Tensor tensor = floats_of(found->second, 2);
  const Extras extras = declared_extras(outputs);
  const std::string_view head = outputs.is_named() ? outputs.options.head : recognise(tensor, extras, outputs);
  if (head.empty()) return std::nullopt;

  const Table as_rows(tensor, false);
  if (head == "rows") return read_rows(as_rows, extras, {}, outputs);
  if (head == "rtdetr") {
    // Older releases give a score for each class.
    const BoxReader reader = BoxReader::relative(BoxForm::centre_and_size, outputs.input);
    if (as_rows.fields() < 4 || !as_rows.all_in(0, [](float x) { return is_relative(x) || std::isnan(x); }))
      return std::nullopt;
    return has_score_and_class(as_rows, {}) ? read_rows(as_rows, {}, reader, outputs)
                                            : read_anchors(as_rows, {}, head, reader, outputs);
  }
  // A small input has fewer anchors than a model may have classes.
  const int64_t declared_fields = 4 + std::ssize(outputs.exported.names) + extras.fields();
  const Table table(tensor, tensor.shape()[0] < tensor.shape()[1] || tensor.shape()[0] == declared_fields);
  return read_anchors(table, extras, head, {BoxForm::centre_and_size}, outputs);
}

}  // namespace anybatch
