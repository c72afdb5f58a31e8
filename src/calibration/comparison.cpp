#include "calibration/comparison.hpp"

#include <algorithm>
#include <ranges>
#include <set>
#include <utility>

#include "base/rows.hpp"

namespace anybatch::engine {
namespace {

/// What is never read may err four times as much. That still catches a tensor that is ruined.
constexpr double background_slack = 16;
/// Whether an anchor holds an object only ranks its detection among the others, which costs less AP than a moved box.
constexpr double objectness_slack = 4;
constexpr std::size_t few_classes = 8;

int64_t width_of(const Reference& reference) {
  return quant::Rows({}, reference.samples.front().shape(), reference.fidelity.axis()).width();
}

/// How many rows each sample has.
std::vector<int64_t> rows_of(const Reference& reference) {
  std::vector<int64_t> counts;
  for (const Tensor& sample : reference.samples) {
    const int64_t width = quant::Rows({}, sample.shape(), reference.fidelity.axis()).width();
    counts.push_back(width == 0 ? 0 : sample.size() / width);
  }
  return counts;
}

bool may_be_boxes(const Reference* reference) { return width_of(*reference) == 4 && !reference->fidelity.scores(); }

/// `head` is some tensors that have the same rows.
void single_out(std::vector<Reference*> head) {
  if (std::ranges::none_of(head, may_be_boxes)) return;
  // Beside an objectness, the classes too are read only where there is an object.
  std::ranges::stable_partition(head, [](const Reference* each) { return width_of(*each) == 1; });
  for (Reference* scores : head) {
    const std::optional<quant::RowChoice> anchors = likely_anchors(scores->fidelity, scores->samples);
    if (!anchors) continue;
    for (Reference* each : head) {
      each->cosine_slack = background_slack;
      if (each == scores) continue;
      each->slack = background_slack;
      each->detections = anchors;
    }
    // The scores are judged at every anchor, since any could become a false detection.
    if (width_of(*scores) == 1) {
      scores->fidelity = scores->fidelity.as_centred_cosine();
      scores->slack = objectness_slack;
    }
    return;
  }
}

}  // namespace

void single_out_detections(std::vector<Reference>& references, const Checkpoints& checkpoints) {
  std::map<std::vector<int64_t>, std::vector<Reference*>> heads;
  for (Reference& each : references) heads[rows_of(each)].push_back(&each);
  for (const std::vector<Reference*>& head : std::views::values(heads)) single_out(head);

  // The same numbers, joined with others or cut into levels, are not held to more.
  std::set<std::string> boxes;
  std::set<std::string> covered;
  for (const Reference& each : references) {
    if (each.cosine_slack > 1) covered.insert(each.name);
    if (each.detections && may_be_boxes(&each)) boxes.insert(each.name);
  }
  for (const auto& [whole, part] : checkpoints.parts) {
    if (boxes.contains(whole)) boxes.insert(part);
  }
  for (const auto& [whole, part] : std::views::reverse(checkpoints.parts)) {
    if (covered.contains(part)) covered.insert(whole);
  }
  for (Reference& each : references) {
    if (each.cosine_slack == 1 && (boxes.contains(each.name) || covered.contains(each.name)))
      each.slack = each.cosine_slack = background_slack;
  }
}

void Comparer::Tally::add(std::size_t sample, std::span<const float> own, std::span<const float> exact,
                          const Shape& shape) {
  fidelity.add(own, exact, shape);
  const double lowest = cosines.lowest_cosine();
  cosines.add(own, exact);
  if (cosines.lowest_cosine() < lowest) worst_sample = sample;
  is_small = is_small && own.size() == exact.size() && own.size() <= (fidelity.scores() ? few_classes : 1);
  if (!is_small) return;
  numbers.insert(numbers.end(), own.begin(), own.end());
  exact_numbers.insert(exact_numbers.end(), exact.begin(), exact.end());
}

Assessment Comparer::Tally::finding(double min_similarity, double min_cosine) const {
  quant::Agreement all = is_small ? quant::Agreement() : cosines;
  if (is_small) all.add(numbers, exact_numbers);
  const Similarity found{{},
                         all.mean_cosine(),
                         all.lowest_cosine(),
                         fidelity.measure(),
                         fidelity.expected(),
                         fidelity.required(min_similarity)};
  const double cosine_excess = (1 - found.mean) / std::max(1 - min_cosine, 1e-12);
  return {found, std::max(cosine_excess, fidelity.excess(min_similarity)), fidelity.noise(), worst_sample};
}

Comparer::Comparer(const Reference& reference) : reference_(&reference), whole_{reference.fidelity} {
  if (reference.detections) detections_ = Tally{reference.fidelity.for_gathered_rows()};
}

void Comparer::add(std::size_t sample, const Tensor& tensor) {
  const Tensor& reference = reference_->samples.at(sample);
  const std::vector<float> own = as_floats(tensor);
  const std::vector<float> exact = as_floats(reference);
  whole_.add(sample, own, exact, reference.shape());
  if (!detections_ || own.size() != exact.size()) return;
  const std::vector<int64_t>& anchors = reference_->detections->at(sample);
  if (anchors.empty()) return;
  const int axis = reference_->fidelity.axis();
  const quant::Rows rows(exact, reference.shape(), axis);
  detections_->add(sample, gathered(quant::Rows(own, reference.shape(), axis), anchors), gathered(rows, anchors),
                   {std::ssize(anchors), rows.width()});
}

Assessment Comparer::finding(double min_similarity) const {
  const auto loosened = [&](double slack) {
    return slack == 1 ? min_similarity : std::max(1 - slack * (1 - min_similarity), 0.0);
  };
  Assessment found = whole_.finding(loosened(reference_->slack), loosened(reference_->cosine_slack));
  if (detections_) {
    // A few samples have too few detections for a steady estimate, so the noise stays that of all anchors.
    const Assessment whole = std::exchange(found, detections_->finding(min_similarity, min_similarity));
    found.excess = std::max(found.excess, whole.excess);
    found.noise = whole.noise;
    found.worst_sample = whole.worst_sample;
  }
  found.tensor = reference_->name;
  return found;
}

}  // namespace anybatch::engine
