#include "detect/heads.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "base/dtype.hpp"
#include "base/error.hpp"
#include "base/shape.hpp"
#include "data/convert.hpp"

namespace anybatch {
namespace {

using Row = std::vector<Outputs::Entry>;

Error unreadable(const Row& row, std::string_view problem, std::string hint) {
  std::vector<std::string> outputs;
  for (const auto& [name, tensor] : row) outputs.push_back(fmt::format("'{}' {}", name, to_string(tensor.shape())));
  return {ErrorKind::bad_option, fmt::format("detect: {}; an image gives {}", problem, fmt::join(outputs, ", ")),
          std::move(hint)};
}

Error unknown_head(const Row& row, std::string_view head) {
  return unreadable(
      row,
      head == "auto" ? "the outputs are of no kind that is certain" : fmt::format("the outputs do not fit '{}'", head),
      fmt::format("name the kind of head: {}", fmt::join(std::span(head_names).subspan(1), ", ")));
}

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

/// A bare head: for each anchor its centre and size, then perhaps an objectness, then a score for each class.
struct Table {
  Tensor tensor;
  bool anchors_last = false;

  int64_t anchors() const { return tensor.shape()[anchors_last ? 1 : 0]; }
  int64_t fields() const { return tensor.shape()[anchors_last ? 0 : 1]; }
};

/// The offsets and logarithms of an undecoded YOLOX head are small numbers, where pixels span the input.
bool holds_offsets(const Table& table, Extent input) {
  const std::span values = table.tensor.values<float>();
  for (int64_t i = 0; i < table.anchors(); ++i) {
    if (std::abs(values[i * table.fields()]) > static_cast<float>(input.width) / 2) return false;
  }
  return true;
}

std::string_view recognise(const Table& table, Extent input) {
  const bool one_per_cell = !grids_with(table.anchors(), 1, input).empty();
  if (table.anchors_last) return one_per_cell ? "yolov8" : "auto";
  if (!grids_with(table.anchors(), 3, input).empty()) return "yolov5";
  return one_per_cell && holds_offsets(table, input) ? "yolox" : "auto";
}

/// A segmentation model's last fields weigh its mask prototypes, which are its other output.
int64_t mask_fields(const Row& row) {
  return row.size() == 2 && row[1].second.shape().size() == 3 ? row[1].second.shape()[0] : 0;
}

/// From an offset in the anchor's cell and the logarithm of a size, both in strides, to pixels.
void decode_yolox(std::array<float, 4>& box, int64_t anchor, const std::vector<Grid>& grids) {
  auto grid = grids.begin();
  for (; anchor >= grid->cells; ++grid) anchor -= grid->cells;
  const int64_t line = anchor / grid->columns;
  box = {box[0] + static_cast<float>(anchor % grid->columns), box[1] + static_cast<float>(line), std::exp(box[2]),
         std::exp(box[3])};
  for (float& length : box) length *= static_cast<float>(grid->stride);
}

Candidates read_bare_head(const Row& row, Extent input, const DetectOptions& options) {
  const Tensor& first = row.at(0).second;
  if (first.shape().size() != 2 || !is_float(first.dtype())) throw unknown_head(row, options.head);
  const Table table{convert_input(first, DType::f32), first.shape()[0] < first.shape()[1]};
  const std::string_view head = options.head == "auto" ? recognise(table, input) : options.head;
  const std::vector<Grid> grids = grids_with(table.anchors(), 1, input);
  const int64_t first_class = head == "yolov5" || head == "yolox" ? 5 : 4;
  const int64_t classes = options.classes > 0 ? options.classes : table.fields() - first_class - mask_fields(row);
  if (head == "auto" || (head == "yolox" && grids.empty()) || classes < 1 || first_class + classes > table.fields()) {
    throw unknown_head(row, options.head);
  }

  const std::span values = table.tensor.values<float>();
  const int64_t anchor_step = table.anchors_last ? 1 : table.fields();
  const int64_t field_step = table.anchors_last ? table.anchors() : 1;
  Candidates candidates{.classes = static_cast<int>(classes)};
  for (int64_t anchor = 0; anchor < table.anchors(); ++anchor) {
    const auto field = [&](int64_t i) { return values[anchor * anchor_step + i * field_step]; };
    const float objectness = first_class == 5 ? field(4) : 1;
    if (objectness < options.score_threshold) continue;
    int64_t best = first_class;
    for (int64_t i = first_class + 1; i < first_class + classes; ++i) best = field(i) > field(best) ? i : best;
    const float score = objectness * field(best);
    if (score > 1.01F) {
      throw unreadable(row, fmt::format("a score is {}, which is no probability", score),
                       "export the head with its sigmoids; if keypoints follow the scores, give the number of classes");
    }
    if (!(score >= options.score_threshold)) continue;
    std::array box = {field(0), field(1), field(2), field(3)};
    if (head == "yolox") decode_yolox(box, anchor, grids);
    const auto [x, y, width, height] = box;
    candidates.boxes.push_back({x - width / 2, y - height / 2, x + width / 2, y + height / 2, score,
                                static_cast<int>(best - first_class), anchor});
  }
  return candidates;
}

/// The four outputs of an NMS plugin or of the TensorFlow Object Detection API.
struct Finished {
  Tensor count;
  Tensor boxes;
  Tensor scores;
  Tensor classes;
};

/// By TensorFlow's names, of which the API has more than these four; else by shape, type and the plugins' order.
std::optional<Finished> finished_outputs(const Row& row) {
  std::vector<Tensor> four;
  for (const std::string_view wanted : {"num_detections", "detection_boxes", "detection_scores", "detection_classes"}) {
    for (const auto& [name, tensor] : row) {
      if (name.substr(0, name.find(':')) == wanted) four.push_back(tensor);
    }
  }
  if (four.size() != 4) {
    if (row.size() != 4) return std::nullopt;
    Row sorted = row;
    std::ranges::stable_sort(sorted, {}, [](const Outputs::Entry& output) {
      const auto& [name, tensor] = output;
      if (tensor.size() == 1) return 0;
      if (tensor.shape().size() == 2) return 1;
      return !is_float(tensor.dtype()) || name.find("class") != std::string::npos ||
                     name.find("label") != std::string::npos
                 ? 3
                 : 2;
    });
    four = {sorted[0].second, sorted[1].second, sorted[2].second, sorted[3].second};
  }
  const int64_t rows = four[2].size();
  if (four[0].size() != 1 || four[1].shape() != Shape{rows, 4} || four[3].size() != rows) return std::nullopt;
  return Finished{four[0], four[1], four[2], four[3]};
}

Candidates read_finished(const Row& row, const Finished& outputs, Extent input, const DetectOptions& options) {
  const std::vector<double> corners = to_doubles(outputs.boxes);
  const std::vector<double> scores = to_doubles(outputs.scores);
  const std::vector<double> classes = to_doubles(outputs.classes);
  const double count = to_doubles(outputs.count)[0];
  // Only TensorFlow counts in floats.
  const bool tensorflow = options.head == "tensorflow" || (options.head == "auto" && is_float(outputs.count.dtype()));
  if (options.head == "auto" && !tensorflow && count > 0 && !corners.empty() && std::ranges::max(corners) < 2) {
    throw unreadable(row, "the boxes run from 0 to 1, and nothing tells whether x or y comes first",
                     "name the head: relative_boxes for x first, tensorflow for y first");
  }
  const bool relative = tensorflow || options.head == "relative_boxes";
  Candidates candidates{.suppressed = true, .classes = options.classes};
  for (int64_t i = 0; i < std::ssize(scores) && static_cast<double>(i) < count; ++i) {
    const bool kept = scores[i] >= options.score_threshold && std::abs(classes[i]) < 1e9;  // Not if either is NaN.
    if (!kept) continue;
    const auto x = [&](int at) {
      return static_cast<float>(corners[4 * i + at + (tensorflow ? 1 : 0)] * (relative ? input.width : 1));
    };
    const auto y = [&](int at) {
      return static_cast<float>(corners[4 * i + at + (tensorflow ? 0 : 1)] * (relative ? input.height : 1));
    };
    candidates.boxes.push_back(
        {x(0), y(0), x(2), y(2), static_cast<float>(scores[i]), static_cast<int>(classes[i]), i});
  }
  return candidates;
}

}  // namespace

Candidates read_head(const Row& row, Extent input, const DetectOptions& options) {
  if (options.head.starts_with("yolo")) return read_bare_head(row, input, options);
  if (const std::optional<Finished> outputs = finished_outputs(row))
    return read_finished(row, *outputs, input, options);
  if (options.head != "auto") throw unknown_head(row, options.head);
  return read_bare_head(row, input, options);
}

}  // namespace anybatch
