#include <algorithm>

#include "base/dtype.hpp"
#include "base/rows.hpp"
#include "detect/heads/head.hpp"

// Models that choose their own boxes: NMS plugins, TensorFlow's Object Detection API, torchvision, MMDeploy, and the
// deployed forms of RT-DETR, D-FINE and DEIM.
namespace anybatch {
namespace {

/// Null for those that a model lacks.
struct Lists {
  const Tensor* boxes = nullptr;
  const Tensor* scores = nullptr;  ///< Without them, each box has its score as a fifth number.
  const Tensor* classes = nullptr;
  const Tensor* count = nullptr;
  const Tensor* masks = nullptr;
  const Tensor* keypoints = nullptr;
  const Tensor* keypoint_scores = nullptr;

  int64_t box_fields() const { return scores != nullptr ? 4 : 5; }
  int64_t size() const { return classes->size(); }
  bool agree() const {
    return boxes != nullptr && classes != nullptr && !boxes->shape().empty() && boxes->shape().back() == box_fields() &&
           boxes->size() == box_fields() * size() && (scores == nullptr || scores->size() == size()) &&
           (count == nullptr || count->size() == 1);
  }
};

/// The Object Detection API has more outputs than these, of the same shapes.
Lists by_tensorflows_names(const HeadOutputs& outputs) {
  return {outputs.find("detection_boxes"),          outputs.find("detection_scores"),
          outputs.find("detection_classes"),        outputs.find("num_detections"),
          outputs.find("detection_masks"),          outputs.find("detection_keypoints"),
          outputs.find("detection_keypoint_scores")};
}

/// Orders the outputs that have a number for each box: the count, the scores, the classes. Ties keep the plugins'
/// order.
int place_of(const Outputs::Entry* output, int64_t boxes) {
  const auto& [name, tensor] = *output;
  if (tensor.size() != boxes || mentions(name, {"num", "count", "valid"})) return 0;
  if (mentions(name, {"class", "label"})) return 4;
  if (!is_float(tensor.dtype())) return 3;
  return mentions(name, {"score", "conf"}) || !std::ranges::all_of(as_floats(tensor), is_class) ? 1 : 2;
}

Lists by_shapes(const HeadOutputs& outputs) {
  const auto boxes = std::ranges::find_if(outputs.row, [](const Outputs::Entry& output) {
    const Shape shape = squeezed(output.second.shape(), 2);
    return is_float(output.second.dtype()) && shape.size() == 2 && (shape[1] == 4 || shape[1] == 5) &&
           !mentions(output.first, {"score", "class", "label"});
  });
  if (boxes == outputs.row.end()) return {};
  Lists lists{&boxes->second};
  const int64_t fields = lists.boxes->shape().back();
  const int64_t size = lists.boxes->size() / fields;
  std::vector<const Outputs::Entry*> numbers;
  for (const Outputs::Entry& output : outputs.row) {
    const auto& [name, tensor] = output;
    const Shape& shape = tensor.shape();
    if (&tensor == lists.boxes) continue;
    if (mentions(name, {"mask"}) || (shape.size() == 4 && shape[0] == size && shape[1] == 1)) {
      lists.masks = &tensor;
    } else if (shape.size() >= 3 && shape.back() == 3) {
      lists.keypoints = &tensor;
    } else if ((tensor.size() == size || tensor.size() == 1) && (size > 0 || shape.size() < 2 || shape.back() < 2)) {
      numbers.push_back(&output);
    }
  }
  const int64_t wanted = fields == 4 ? 2 : 1;
  if (std::ssize(numbers) != wanted && std::ssize(numbers) != wanted + 1) return {};
  if (std::ssize(numbers) > wanted) {
    const auto count =
        std::ranges::min_element(numbers, {}, [&](const auto* each) { return place_of(each, size) > 0; });
    lists.count = &(*count)->second;
    numbers.erase(count);
  }
  std::ranges::stable_sort(numbers, {}, [&](const auto* each) { return place_of(each, size); });
  lists.classes = &numbers.back()->second;
  if (fields == 4) lists.scores = &numbers.front()->second;
  return lists;
}

BoxReader reader_for(const Lists& lists, const HeadOutputs& outputs, bool has_tensorflows_names) {
  const std::string& head = outputs.options.head;
  // Only TensorFlow counts in floats. The plugins count in integers, also under its names.
  const bool is_tensorflows = lists.count != nullptr ? is_float(lists.count->dtype()) : has_tensorflows_names;
  if (head == "tensorflow" || (head == "auto" && is_tensorflows)) {
    return BoxReader::relative(BoxForm::corners_y_first, outputs.input);
  }
  BoxReader reader = BoxReader::relative(BoxForm::corners, outputs.input);
  if (head == "relative_boxes") return reader;
  if (outputs.told_size) {
    reader.scale_x /= static_cast<float>(outputs.told_size->width);
    reader.scale_y /= static_cast<float>(outputs.told_size->height);
    return reader;
  }
  const std::vector<float> corners = as_floats(*lists.boxes);
  const bool has_any = !corners.empty() && (lists.count == nullptr || as_floats(*lists.count)[0] > 0);
  if (head == "auto" && has_any && std::ranges::max(corners) > 0 && is_relative(std::ranges::max(corners))) {
    throw outputs.unreadable("the boxes run from 0 to 1, and nothing tells whether x or y comes first",
                             "name the head: relative_boxes for x first, tensorflow for y first");
  }
  return {};
}

/// Whether `tensor` has two last axes that are not empty for each of `count` boxes, and nothing else.
bool has_matrix_for_each(const Tensor& tensor, int64_t count) {
  const Shape& shape = tensor.shape();
  return shape.size() >= 3 && tensor.size() > 0 && tensor.size() == count * shape.end()[-2] * shape.back();
}

void add_masks(const Lists& lists, const HeadOutputs& outputs, Candidates& candidates) {
  if (!has_matrix_for_each(*lists.masks, lists.size())) {
    throw outputs.unreadable("the masks are not one for each box",
                             "export the model with the masks of the classes found");
  }
  // A mask head draws a small square for each box, which some models then paste into the picture.
  constexpr int64_t largest_of_a_box = 56;
  const Tensor planes = floats_of(*lists.masks, 3);
  const int64_t height = planes.shape().end()[-2];
  const int64_t width = planes.shape().back();
  const bool is_pasted = height == outputs.input.height && width == outputs.input.width;
  const bool of_box = !is_pasted && height == width && width <= largest_of_a_box;
  candidates.mask = mask_reader(planes, of_box ? MaskPlane::Span::box : MaskPlane::Span::input,
                                std::ranges::all_of(planes.values<float>(), is_probability) ? 0.5F : 0);
}

void add_keypoints(const Lists& lists, const HeadOutputs& outputs, const BoxReader& reader, Candidates& candidates) {
  if (!has_matrix_for_each(*lists.keypoints, lists.size()) || lists.keypoints->shape().back() < 2) {
    throw outputs.unreadable("the keypoints are not a list of points for each box", "export the model without them");
  }
  const int64_t fields = lists.keypoints->shape().back();
  const int64_t each = lists.keypoints->shape().end()[-2];
  const bool has_scores = lists.keypoint_scores != nullptr && lists.keypoint_scores->size() == lists.size() * each;
  candidates.keypoints = [=, values = as_floats(*lists.keypoints),
                          scores =
                              has_scores ? as_floats(*lists.keypoint_scores) : std::vector<float>()](int64_t anchor) {
    std::vector<Keypoint> keypoints;
    for (int64_t i = anchor * each; i < (anchor + 1) * each; ++i) {
      const float* point = &values[i * fields];
      const Detection at = reader({point[0], point[1]}, has_scores ? scores[i] : fields > 2 ? point[2] : 1, 0, 0);
      keypoints.push_back({at.left, at.top, at.score});
    }
    return keypoints;
  };
}

}  // namespace

std::optional<Candidates> read_lists(const HeadOutputs& outputs) {
  if (!outputs.may_be({"boxes", "relative_boxes", "tensorflow"}) || outputs.row.size() < 2) return std::nullopt;
  Lists lists = by_tensorflows_names(outputs);
  const bool has_tensorflows_names = lists.agree();
  if (!has_tensorflows_names) lists = by_shapes(outputs);
  if (!lists.agree()) return std::nullopt;

  const std::vector<float> boxes = as_floats(*lists.boxes);
  const std::vector<float> scores = lists.scores != nullptr ? as_floats(*lists.scores) : std::vector<float>();
  const std::vector<float> classes = as_floats(*lists.classes);
  const float count = lists.count != nullptr ? as_floats(*lists.count)[0] : static_cast<float>(lists.size());
  const BoxReader reader = reader_for(lists, outputs, has_tensorflows_names);
  Candidates candidates;
  for (int64_t i = 0; i < lists.size() && static_cast<float>(i) < count; ++i) {
    const float* box = &boxes[i * lists.box_fields()];
    const float score = scores.empty() ? box[4] : scores[i];
    if (!(score >= outputs.options.score_threshold)) continue;
    if (!is_class(classes[i]) || !is_probability(score)) return std::nullopt;
    candidates.objects.push_back(reader({box[0], box[1], box[2], box[3]}, score, static_cast<int>(classes[i]), i));
  }
  if (candidates.objects.empty()) return candidates;
  if (lists.masks != nullptr) add_masks(lists, outputs, candidates);
  if (lists.keypoints != nullptr) add_keypoints(lists, outputs, reader, candidates);
  return candidates;
}

}  // namespace anybatch
