#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/dtype.hpp"
#include "detect/heads/head.hpp"

// The queries of DETR and its successors, and the decoded anchors of SSD, YOLO-NAS and their like.
namespace anybatch {
namespace {

struct Pair {
  Tensor boxes;   ///< [size, 4]
  Tensor scores;  ///< [size, columns]

  int64_t size() const { return boxes.shape()[0]; }
  int64_t columns() const { return scores.shape()[1]; }
  Box box(int64_t i) const {
    const float* own = &boxes.values<float>()[4 * i];
    return {own[0], own[1], own[2], own[3]};
  }
  std::span<const float> scores_of(int64_t i) const { return scores.values<float>().subspan(i * columns(), columns()); }

  template <class Test>
  double share(const Test& test) const {
    int64_t count = 0;
    for (int64_t i = 0; i < size(); ++i) count += test(i) ? 1 : 0;
    return static_cast<double>(count) / static_cast<double>(size());
  }
};

/// The first two tables among the outputs. With four classes, only a name tells them apart.
std::optional<Pair> pair_in(const HeadOutputs& outputs) {
  std::vector<Outputs::Entry> tables;
  for (const auto& [name, tensor] : outputs.row) {
    if (tables.size() == 2 || !is_float(tensor.dtype()) || tensor.size() == 0) continue;
    if (squeezed(tensor.shape(), 2).size() == 2) tables.emplace_back(name, floats_of(tensor, 2));
  }
  if (tables.size() != 2 || tables[0].second.shape()[0] != tables[1].second.shape()[0]) return std::nullopt;
  const auto likeness_to_boxes = [](const Outputs::Entry& table) {
    return table.second.shape()[1] != 4 ? 0 : mentions(table.first, {"box", "dets"}) ? 2 : 1;
  };
  if (likeness_to_boxes(tables[0]) == likeness_to_boxes(tables[1])) return std::nullopt;
  std::ranges::sort(tables, std::greater(), likeness_to_boxes);
  return Pair{tables[0].second, tables[1].second};
}

/// Most queries find nothing. Under a softmax they say so with the last class; under sigmoids, with low logits for all.
std::string_view recognise_logits(const Pair& pair, const HeadOutputs& outputs) {
  const double last_wins = pair.columns() < 2 ? 0 : pair.share([&](int64_t i) {
    const std::span logits = pair.scores_of(i);
    return logits.back() > std::ranges::max(logits.first(logits.size() - 1));
  });
  const double all_low = pair.share([&](int64_t i) { return std::ranges::max(pair.scores_of(i)) < 0; });
  if (all_low >= 0.1 && last_wins < 0.5) return "rtdetr";
  if (all_low < 0.1 && last_wins >= 0.1) return "detr";
  throw outputs.ambiguous("detr", "rtdetr", "the logits are for a softmax whose last class is 'no object'");
}

/// Empty if they are of no certain kind.
std::string_view recognise(const Pair& pair, const HeadOutputs& outputs, bool relative, bool has_logits) {
  if (has_logits) {
    const bool decoded = relative && std::ranges::min(pair.boxes.values<float>()) > -0.5F;
    return decoded ? recognise_logits(pair, outputs) : "";
  }
  const auto has_corners = [&](int64_t i) {
    return pair.box(i)[0] <= pair.box(i)[2] && pair.box(i)[1] <= pair.box(i)[3];
  };
  const auto sums_to_one = [&](int64_t i) {
    return std::abs(std::reduce(pair.scores_of(i).begin(), pair.scores_of(i).end()) - 1) < 0.02F;
  };
  const auto first_wins = [&](int64_t i) { return pair.scores_of(i).front() > 0.5F; };
  if (pair.share(has_corners) < 0.9) return "";
  if (pair.columns() > 1 && pair.share(sums_to_one) > 0.9) return pair.share(first_wins) > 0.5 ? "ssd" : "";
  if (!relative) return "boxes";
  throw outputs.ambiguous("relative_boxes", "tensorflow", "x comes before y");
}

/// Each query counts for its best class.
Candidates read_softmax_queries(const Pair& pair, const HeadOutputs& outputs, bool has_logits) {
  const BoxReader reader = BoxReader::relative(BoxForm::centre_and_size, outputs.input);
  Candidates candidates{.classes = static_cast<int>(pair.columns() - 1)};
  for (int64_t query = 0; query < pair.size(); ++query) {
    const std::span scores = pair.scores_of(query);
    const auto best = std::max_element(scores.begin(), scores.end() - 1);
    float inverse = 0;
    for (const float logit : scores) inverse += std::exp(logit - *best);
    const float score = has_logits ? 1 / inverse : *best;
    if (score >= outputs.options.score_threshold)
      candidates.objects.push_back(reader(pair.box(query), score, best - scores.begin(), query));
  }
  return candidates;
}

/// Each query counts for every class that passes.
Candidates read_sigmoid_queries(const Pair& pair, const HeadOutputs& outputs, bool has_logits) {
  const BoxReader reader = BoxReader::relative(BoxForm::centre_and_size, outputs.input);
  Candidates candidates{.classes = static_cast<int>(pair.columns())};
  for (int64_t query = 0; query < pair.size(); ++query) {
    for (int64_t class_index = 0; const float value : pair.scores_of(query)) {
      const float score = has_logits ? 1 / (1 + std::exp(-value)) : value;
      if (score >= outputs.options.score_threshold)
        candidates.objects.push_back(reader(pair.box(query), score, class_index, query));
      ++class_index;
    }
  }
  return candidates;
}

/// Each anchor counts for its best class from `first_class` on.
Candidates read_anchors(const Pair& pair, const HeadOutputs& outputs, const BoxReader& reader, int first_class) {
  Candidates candidates{.needs_nms = true, .classes = static_cast<int>(pair.columns())};
  for (int64_t anchor = 0; anchor < pair.size(); ++anchor) {
    const std::span scores = pair.scores_of(anchor);
    const auto best = std::max_element(scores.begin() + first_class, scores.end());
    if (*best >= outputs.options.score_threshold)
      candidates.objects.push_back(reader(pair.box(anchor), *best, best - scores.begin(), anchor));
  }
  return candidates;
}

}  // namespace

std::optional<Candidates> read_pair(const HeadOutputs& outputs) {
  if (!outputs.may_be({"detr", "rtdetr", "ssd", "boxes", "relative_boxes", "tensorflow"})) return std::nullopt;
  const std::optional<Pair> pair = pair_in(outputs);
  if (!pair) return std::nullopt;
  const bool relative = is_relative(std::ranges::max(pair->boxes.values<float>()));
  const bool has_logits = !std::ranges::all_of(pair->scores.values<float>(), is_probability);
  const std::string_view head =
      outputs.is_named() ? outputs.options.head : recognise(*pair, outputs, relative, has_logits);
  if (head.empty() || (pair->columns() < 2 && (head == "detr" || head == "ssd"))) return std::nullopt;

  if (head == "detr" || head == "rtdetr") {
    if (!relative) return std::nullopt;
    Candidates candidates = (head == "detr" ? read_softmax_queries : read_sigmoid_queries)(*pair, outputs, has_logits);
    for (const auto& [name, tensor] : outputs.row) {
      if (!mentions(name, {"mask"}) || tensor.size() == 0) continue;
      const Tensor planes = floats_of(tensor, 3);
      if (planes.shape().size() == 3 && planes.shape()[0] == pair->size())
        candidates.mask = mask_reader(planes, MaskPlane::Span::input, 0);
    }
    return candidates;
  }
  if (has_logits) return std::nullopt;
  const BoxForm form = head == "tensorflow" ? BoxForm::corners_y_first : BoxForm::corners;
  const bool in_pixels = head == "boxes" || (head == "ssd" && !relative);
  return read_anchors(*pair, outputs, in_pixels ? BoxReader() : BoxReader::relative(form, outputs.input),
                      head == "ssd" ? 1 : 0);
}

}  // namespace anybatch
