#include <algorithm>
#include <cmath>
#include <tuple>

#include "onnx/ops/common.hpp"

// Non-maximum suppression under three contracts, which differ in their comparisons, caps and outputs. Equal scores
// go to the lower box, and then to the lower class.
namespace anybatch::onnx {
namespace {

using Box = std::array<float, 4>;

Box from_centre(const Box& b) { return {b[0] - b[2] / 2, b[1] - b[3] / 2, b[0] + b[2] / 2, b[1] + b[3] / 2}; }
Box in_order(const Box& b) {
  return {std::min(b[0], b[2]), std::min(b[1], b[3]), std::max(b[0], b[2]), std::max(b[1], b[3])};
}

struct Candidate {
  float score;
  int64_t index;  ///< Of the box.
  int64_t label;
  Box box{};
};

constexpr auto is_better = [](const Candidate& a, const Candidate& b) {
  return std::tie(b.score, a.index, a.label) < std::tie(a.score, b.index, b.label);
};
constexpr auto is_worse = [](const Candidate& a, const Candidate& b) { return is_better(b, a); };

/// Leaves the best `count`, in any order.
void keep_best(std::vector<Candidate>& candidates, int64_t count) {
  if (std::ssize(candidates) <= count) return;
  std::ranges::nth_element(candidates, candidates.begin() + count, is_better);
  candidates.resize(count);
}

struct Suppression {
  float threshold;
  bool at_threshold = false;  ///< An overlap equal to the threshold suppresses too.
  bool across_labels = false;
  /// Added to each side, for boxes whose last pixel counts.
  float area_margin = 0;
  float overlap_margin = 0;

  float overlap(const Box& a, const Box& b) const {
    const float width = std::min(a[2], b[2]) - std::max(a[0], b[0]);
    const float height = std::min(a[3], b[3]) - std::max(a[1], b[1]);
    if (width < 0 || height < 0) return 0;
    const auto area = [&](const Box& box) { return (box[2] - box[0] + area_margin) * (box[3] - box[1] + area_margin); };
    const float both = (width + overlap_margin) * (height + overlap_margin);
    const float either = area(a) + area(b) - both;
    return both > 0 && either > 0 ? both / either : 0;
  }

  /// The best `limit` of the candidates that no better survivor suppresses, best first.
  std::vector<Candidate> survivors(std::vector<Candidate> candidates, int64_t limit) const {
    std::vector<Candidate> kept;
    std::vector<std::pair<Box, int64_t>> rivals;
    std::ranges::make_heap(candidates, is_worse);  // Not sorted, since the limit is usually reached early.
    for (; !candidates.empty() && std::ssize(kept) < limit; candidates.pop_back()) {
      std::ranges::pop_heap(candidates, is_worse);
      const Candidate& candidate = candidates.back();
      const Box box = in_order(candidate.box);
      const auto suppresses = [&](const std::pair<Box, int64_t>& rival) {
        if (!across_labels && rival.second != candidate.label) return false;
        const float iou = overlap(rival.first, box);
        return at_threshold ? iou >= threshold : iou > threshold;
      };
      if (std::ranges::any_of(rivals, suppresses)) continue;
      kept.push_back(candidate);
      rivals.emplace_back(box, candidate.label);
    }
    return kept;
  }
};

Tensor floats_of(const Value& x) { return known(cast(x, DType::f32)); }

Box box_at(const Tensor& boxes, int64_t row) {
  const auto values = boxes.values<float>().subspan(4 * row, 4);
  return {values[0], values[1], values[2], values[3]};
}

Value lower_nms(const Call& node) {
  const Tensor boxes = floats_of(node.input_of_rank(0, 3));
  const Tensor scores = floats_of(node.input_of_rank(1, 3));
  const int64_t classes = scores.shape()[1];
  const int64_t count = scores.shape()[2];
  require(boxes.shape() == Shape{scores.shape()[0], count, 4}, "the boxes do not fit the scores");
  const auto given = [&](int i) { return node.has_input(i) && node.input(i).size() > 0; };
  const int64_t limit = given(2) ? node.known_integer(2) : 0;
  const Suppression rule{given(3) ? static_cast<float>(node.known_real(3)) : 0};
  const double least = given(4) ? node.known_real(4) : 0;
  const bool thresholded = given(4);
  const bool centred = node.flag("center_point_box");

  std::vector<int64_t> selected;
  for (int64_t row = 0; row * count < scores.size(); ++row) {
    const auto row_scores = scores.values<float>().subspan(row * count, count);
    std::vector<Candidate> candidates;
    for (int64_t i = 0; i < count; ++i) {
      if (std::isnan(row_scores[i]) || (thresholded && row_scores[i] <= least)) continue;
      const Box box = box_at(boxes, row / classes * count + i);
      candidates.push_back({row_scores[i], i, 0, centred ? from_centre(box) : box});
    }
    for (const Candidate& kept : rule.survivors(std::move(candidates), limit)) {
      selected.insert(selected.end(), {row / classes, row % classes, kept.index});
    }
  }
  return reshape(integers(selected), {std::ssize(selected) / 3, 3});
}

/// The operands and results that TensorRT's plugins share.
class Plugin {
 public:
  Plugin(const Call& node, int64_t limit, const Shape& count_shape, DType label_type)
      : images(node.input(1).dim(0)), count(node.input(1).dim(1)), classes(node.input(1).dim(2)), limit_(limit) {
    const Value& boxes = node.input(0);
    boxes_each_ = boxes.rank() == 4 ? boxes.dim(2) : 1;
    if (node.input(1).size() != images * count * classes || boxes.dim(0) != images || boxes.dim(1) != count ||
        boxes.size() != images * count * boxes_each_ * 4 || (boxes_each_ != 1 && boxes_each_ != classes)) {
      throw invalid("boxes of shape {} do not fit scores of shape {}", to_string(boxes.shape()),
                    to_string(node.input(1).shape()));
    }
    types_ = {{DType::i32, count_shape},
              {boxes.dtype(), {images, limit, 4}},
              {boxes.dtype(), {images, limit}},
              {label_type, {images, limit}}};
    node.need_all_values(types_);
    boxes_ = floats_of(boxes);
    scores_ = floats_of(node.input(1));
  }

  /// The pairs of a box and a class whose score is at least `least`, without their boxes.
  std::vector<Candidate> candidates(int64_t image, float least, int64_t background) const {
    const auto scores = scores_.values<float>().subspan(image * count * classes, count * classes);
    std::vector<Candidate> found;
    for (int64_t i = 0; i < std::ssize(scores); ++i) {
      if (scores[i] >= least && i % classes != background) found.push_back({scores[i], i / classes, i % classes});
    }
    return found;
  }

  Box box_of(int64_t image, const Candidate& c) const {
    return box_at(boxes_, (image * count + c.index) * boxes_each_ + c.label % boxes_each_);
  }

  /// Adds the next image's detections.
  void report(std::vector<Candidate> detections, int64_t unused_label) {
    results_[0].push_back(static_cast<double>(detections.size()));
    detections.resize(limit_, {0, 0, unused_label});
    for (const Candidate& detection : detections) {
      results_[1].insert(results_[1].end(), detection.box.begin(), detection.box.end());
      results_[2].push_back(detection.score);
      results_[3].push_back(static_cast<double>(detection.label));
    }
  }

  Operands results() const {
    Operands outputs;
    for (std::size_t i = 0; i < types_.size(); ++i)
      outputs.emplace_back(numbers(types_[i].dtype, results_.at(i), types_[i].shape));
    return outputs;
  }

  int64_t images;
  int64_t count;
  int64_t classes;

 private:
  int64_t limit_;
  int64_t boxes_each_ = 1;
  Tensor boxes_;
  Tensor scores_;
  std::vector<Type> types_;
  std::array<std::vector<double>, 4> results_;
};

Box decoded(const Box& delta, const Box& anchor, bool centred) {
  if (centred) {
    return {delta[0] * anchor[2] + anchor[0], delta[1] * anchor[3] + anchor[1], anchor[2] * std::exp(delta[2]),
            anchor[3] * std::exp(delta[3])};
  }
  return {delta[0] + anchor[0], delta[1] + anchor[1], delta[2] + anchor[2], delta[3] + anchor[3]};
}

Operands lower_efficient_nms(const Call& node) {
  constexpr int64_t max_candidates = 5000;
  const int64_t limit = node.count("max_output_boxes");
  const bool logits = node.flag("score_activation");
  const bool centred = node.flag("box_coding");
  const auto threshold = static_cast<float>(node.real("score_threshold"));
  const float least = logits ? std::log(threshold / (1 - threshold)) : threshold;
  const Suppression rule{static_cast<float>(node.real("iou_threshold")), true, node.flag("class_agnostic")};
  const int64_t background = node.integer("background_class", -1);
  Plugin plugin(node, limit, {node.input(1).dim(0), 1}, DType::i32);
  const Tensor anchors =
      node.has_input(2) ? floats_of(stretched(node.input(2), {plugin.images, plugin.count, 4})) : Tensor();

  for (int64_t image = 0; image < plugin.images; ++image) {
    std::vector<Candidate> candidates = plugin.candidates(image, least, background);
    keep_best(candidates, max_candidates);
    for (Candidate& c : candidates) {
      c.box = plugin.box_of(image, c);
      if (anchors.size() > 0) c.box = decoded(c.box, box_at(anchors, image * plugin.count + c.index), centred);
      if (centred) c.box = from_centre(c.box);
      if (logits) c.score = 1 / (1 + std::exp(-c.score));
    }
    plugin.report(rule.survivors(std::move(candidates), limit), 0);
  }
  return plugin.results();
}

template <bool dynamic>
Operands lower_batched_nms(const Call& node) {
  const int64_t per_class = node.count("topK");
  const int64_t limit = node.count("keepTopK");
  const int64_t images = node.input(1).dim(0);
  require(limit <= per_class, "keepTopK is larger than topK, for which TensorRT's plugin writes no rows");
  require(node.integer("numClasses", node.input(1).dim(2)) == node.input(1).dim(2),
          "numClasses does not fit the scores");
  require(!node.flag("shareLocation") || node.input(0).rank() == 3 || node.input(0).dim(2) == 1,
          "shareLocation is set, but each class has its own boxes");
  const float least = std::nextafter(static_cast<float>(node.real("scoreThreshold")), INFINITY);
  const float margin = node.flag("isNormalized", true) ? 0 : 1;
  const Suppression rule{.threshold = static_cast<float>(node.real("iouThreshold")),
                         .area_margin = margin,
                         .overlap_margin = node.flag("caffeSemantics", true) ? margin : 0};
  const bool clips = node.flag("clipBoxes", true);
  Plugin plugin(node, limit, dynamic ? Shape{images, 1} : Shape{images}, node.input(0).dtype());

  for (int64_t image = 0; image < images; ++image) {
    std::vector<std::vector<Candidate>> by_class(plugin.classes);
    for (const Candidate& c : plugin.candidates(image, least, node.integer("backgroundLabelId", -1)))
      by_class[c.label].push_back(c);
    std::vector<Candidate> detections;
    for (std::vector<Candidate>& candidates : by_class) {
      keep_best(candidates, per_class);
      for (Candidate& c : candidates) c.box = plugin.box_of(image, c);
      std::ranges::copy(rule.survivors(candidates, limit), std::back_inserter(detections));
    }
    keep_best(detections, limit);
    std::ranges::sort(detections, is_better);
    for (Candidate& detection : detections) {
      for (float& side : detection.box) side = clips ? std::clamp(side, 0.0F, 1.0F) : side;
    }
    plugin.report(std::move(detections), -1);
  }
  return plugin.results();
}

}  // namespace

Operators detection_operators() {
  // scoreBits only coarsens the plugin's sorting in FP16; here the sorting is always exact.
  constexpr std::string_view batched =
      "backgroundLabelId caffeSemantics clipBoxes iouThreshold isNormalized keepTopK numClasses plugin_namespace "
      "plugin_version scoreBits scoreThreshold shareLocation topK";
  constexpr Trait plugin = Trait::on_host | Trait::any_domain;
  return {
      {"BatchedNMS_TRT", lower_batched_nms<false>, batched, plugin},
      {"BatchedNMSDynamic_TRT", lower_batched_nms<true>, batched, plugin},
      {"EfficientNMS_TRT", lower_efficient_nms,
       "background_class box_coding class_agnostic iou_threshold max_output_boxes plugin_namespace plugin_version "
       "score_activation score_threshold",
       plugin},
      {"NonMaxSuppression", lower_nms, "center_point_box", Trait::on_host},
  };
}

}  // namespace anybatch::onnx
