#include <algorithm>
#include <set>

#include "base/error.hpp"
#include "cli/eval/scorer.hpp"
#include "data/table.hpp"
#include "detect/coco.hpp"
#include "detect/geometry.hpp"
#include "diagnostics/scoring/annotations.hpp"
#include "engine/access.hpp"

namespace anybatch::cli {
namespace {

using scoring::Annotations;
using scoring::FoundBox;
/// By sample, with the model's numbers for categories.
using Findings = std::vector<std::vector<FoundBox>>;

std::vector<FoundBox> boxes_of(const Found& found) {
  std::vector<FoundBox> boxes;
  for (const Detection& object : found.objects) {
    const auto [left, top, width, height] = upright_box(object);
    boxes.push_back({{left, top, width, height}, object.class_index, object.score});
  }
  return boxes;
}

/// The box among `boxes` whose score most exceeds that of any like it among `others`, and by how much.
std::pair<float, int64_t> largest_gain(std::span<const FoundBox> boxes, std::span<const FoundBox> others) {
  std::pair<float, int64_t> largest;
  for (const FoundBox& box : boxes) {
    const auto twin = std::ranges::find_if(others, [&](const FoundBox& other) {
      return other.category == box.category && (other.box == box.box || scoring::overlap(box.box, other.box) >= 0.5);
    });
    largest = std::max(largest, {box.score - (twin == others.end() ? 0 : twin->score), box.category});
  }
  return largest;
}

/// Which category of the annotations each of a model's classes is.
struct Numbering {
  std::string how;
  std::map<int64_t, int64_t> categories;
};

std::optional<Numbering> by_names(const Annotations& annotations, std::span<const std::string> names) {
  std::map<std::string, int64_t> classes;
  for (int64_t i = 0; i < std::ssize(names); ++i) classes.emplace(folded(names[i]), i);
  Numbering numbering{"by their names"};
  // A category without boxes counts for nothing, and may share its name with one that has them.
  for (const Annotations::Image& image : annotations.images) {
    for (const scoring::TrueBox& box : image.boxes) {
      const auto named = classes.find(folded(annotations.categories.at(box.category)));
      if (named == classes.end() ||
          numbering.categories.emplace(named->second, box.category).first->second != box.category)
        return std::nullopt;
    }
  }
  return numbering;
}

Numbering numbering_for(const Annotations& annotations, std::span<const std::string> names, int64_t classes,
                        const Findings& findings) {
  if (std::optional<Numbering> named = by_names(annotations, names)) return *named;
  Numbering in_order{"in the order of the ids"};
  Numbering as_ids{"as ids"};
  for (const auto& [id, name] : annotations.categories) {
    in_order.categories.emplace(std::ssize(in_order.categories), id);
    as_ids.categories.emplace(id, id);
  }
  if (classes == std::ssize(annotations.categories)) return in_order;
  if (classes == coco_classes) {
    Numbering coco{"as COCO's 80"};
    for (int i = 0; i < coco_classes; ++i) coco.categories.emplace(i, coco_category(i));
    return coco;
  }
  if (classes > annotations.categories.rbegin()->first || in_order.categories == as_ids.categories) return as_ids;

  // The model does not tell how many classes it has, but the numbers that it gave may fit one reading only.
  std::set<int64_t> given;
  for (const std::vector<FoundBox>& boxes : findings) {
    for (const FoundBox& box : boxes) given.insert(box.category);
  }
  const auto fits = [&](const Numbering& numbering) {
    return std::ranges::all_of(given, [&](int64_t number) { return numbering.categories.contains(number); });
  };
  if (classes == 0 && (fits(in_order) != fits(as_ids) || given.empty())) return fits(in_order) ? in_order : as_ids;
  throw Error(
      ErrorKind::bad_option,
      fmt::format("nothing tells which of the {} categories each class of the model is", annotations.categories.size()),
      fmt::format("name the classes with --labels, as the annotations do; or give --classes {} if they are in "
                  "the order of the ids, or --classes {} if they are the ids",
                  annotations.categories.size(), annotations.categories.rbegin()->first + 1));
}

class BoxScorer final : public Scorer {
 public:
  explicit BoxScorer(const ScorerSetup& setup)
      : setup_(setup),
        decoder_(setup.engine, setup.settings.detect_options, false),
        labels_(setup.settings.labels, setup.engine),
        annotations_(scoring::read_annotations(setup.truth)),
        images_(setup.index.files().size()) {
    std::vector<std::string_view> names(annotations_.images.size());
    std::ranges::transform(annotations_.images, names.begin(), &Annotations::Image::file);
    const std::vector<scoring::FileIndex::Matches> matches = setup.index.find(names);
    bool has_box = false;
    for (std::size_t i = 0; i < names.size(); ++i) {
      const std::optional<std::size_t> sample = setup.index.only(matches[i], names[i]);
      if (!sample) {
        scores_.missing.emplace_back(names[i]);
        continue;
      }
      if (images_[*sample] != nullptr) throw unfit(fmt::format("lists '{}' twice", setup.index.files()[*sample]));
      images_[*sample] = &annotations_.images[i];
      scored_.push_back(*sample);
      has_box = has_box || !std::ranges::all_of(images_[*sample]->boxes, &scoring::TrueBox::is_crowd);
    }
    if (!has_box) throw unfit("has no box for any of the images");
  }

  void add(const Results& results, const Results* in_fp32) override {
    const std::size_t first = own_.size();
    for (const Found& found : objects_in(results, decoder_)) {
      classes_ = found.classes;
      names_ = labels_.of(classes_);
      own_.push_back(boxes_of(found));
    }
    if (in_fp32 != nullptr) std::ranges::transform(objects_in(*in_fp32, decoder_), std::back_inserter(fp32_), boxes_of);
    for (std::size_t i = first; i < own_.size(); ++i) {
      const Sample& sample = results.samples[i - first];
      check_size(sample, images_.at(i));
      if (images_[i] == nullptr) scores_.unlabelled.push_back(sample.origin);
      if (in_fp32 != nullptr) scores_.changes.push_back(change_of(sample.origin, own_[i], fp32_[i]));
    }
  }

  Scores finish() override {
    const Listener& listener = setup_.job.listener;
    if (resized_ > 0) {
      listener.warning(fmt::format("{} of the images do not have the size that their boxes were drawn for: {}",
                                   resized_, first_resized_));
    }
    const Numbering numbering = numbering_for(annotations_, names_, classes_, own_);
    listener.note("the model's classes are taken for categories " + numbering.how);
    scores_.samples = std::ssize(scored_);
    scores_.metrics = metrics_of(own_, numbering);
    if (!fp32_.empty()) scores_.in_fp32 = metrics_of(fp32_, numbering);
    return scores_;
  }

 private:
  Error unfit(std::string_view problem) const {
    return {ErrorKind::bad_input, fmt::format("'{}' {}", setup_.truth.string(), problem),
            "give the annotations of these images, each with its own file_name"};
  }

  void check_size(const Sample& sample, const Annotations::Image* annotated) {
    const auto [height, width] = sample.placement->image;
    if (annotated == nullptr || annotated->width == 0 || (annotated->width == width && annotated->height == height))
      return;
    if (resized_++ > 0) return;
    first_resized_ =
        fmt::format("'{}' is {} x {}, not {} x {}", sample.origin, width, height, annotated->width, annotated->height);
  }

  Change change_of(const std::string& file, std::span<const FoundBox> own, std::span<const FoundBox> exact) const {
    const auto gain = largest_gain(own, exact);
    const auto loss = largest_gain(exact, own);
    const auto [amount, number] = std::max(gain, loss);
    const bool named = number >= 0 && number < std::ssize(names_);
    return {file, amount,
            fmt::format("a box of {} {}", named ? names_[number] : fmt::format("class {}", number),
                        gain > loss ? "rose" : "fell")};
  }

  std::vector<Metric> metrics_of(const Findings& findings, const Numbering& numbering) const {
    std::vector<scoring::ScoredImage> images;
    for (const std::size_t sample : scored_) {
      scoring::ScoredImage& image = images.emplace_back(scoring::ScoredImage{images_[sample]->boxes});
      for (const FoundBox& found : findings[sample]) {
        const auto category = numbering.categories.find(found.category);
        if (category != numbering.categories.end()) image.found.push_back({found.box, category->second, found.score});
      }
    }
    scoring::AveragePrecision precision;
    engine::with_threads_of(setup_.engine, [&] { precision = scoring::average_precision(images); });
    return {{"ap", precision.ap}, {"ap50", precision.ap50}};
  }

  const ScorerSetup& setup_;
  Decoder decoder_;
  Labels labels_;
  Annotations annotations_;
  std::vector<const Annotations::Image*> images_;  ///< By sample; null for one that is not annotated.
  std::vector<std::size_t> scored_;                ///< The others, in the order of the annotations.
  int64_t classes_ = 0;
  std::span<const std::string> names_;
  Findings own_;
  Findings fp32_;
  int64_t resized_ = 0;
  std::string first_resized_;
  Scores scores_;
};

}  // namespace

std::unique_ptr<Scorer> box_scorer(const ScorerSetup& setup) { return std::make_unique<BoxScorer>(setup); }

}  // namespace anybatch::cli
