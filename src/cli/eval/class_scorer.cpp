#include <algorithm>
#include <cmath>

#include "base/error.hpp"
#include "base/shape.hpp"
#include "cli/eval/scorer.hpp"
#include "data/convert.hpp"
#include "diagnostics/scoring/true_classes.hpp"

namespace anybatch::cli {
namespace {

using ClassScores = std::vector<double>;

ClassScores scores_of(const Results& results, int64_t i) {
  const std::vector<Outputs::Entry> row = results.row(i);
  if (const Tensor* scores = class_scores_in(row)) return to_doubles(*scores);
  throw Error(ErrorKind::bad_option,
              fmt::format("top-1 needs one score for each class, but output '{}' gives {} for a sample",
                          row.at(0).first, to_string(row.at(0).second.shape())),
              "for a detector, give COCO annotations in a .json file as --truth");
}

int64_t winner_of(const ClassScores& scores) { return std::ranges::max_element(scores) - scores.begin(); }

struct Tally {
  void add(const ClassScores& scores, int64_t truth) {
    ++samples;
    if (std::ranges::any_of(scores, [](double score) { return std::isnan(score); })) return;
    // Of equal scores the first wins, as in --top.
    int64_t better = 0;
    for (int64_t i = 0; i < std::ssize(scores); ++i)
      better += scores[i] > scores[truth] || (scores[i] == scores[truth] && i < truth) ? 1 : 0;
    top1 += better < 1 ? 1 : 0;
    top5 += better < 5 ? 1 : 0;
    one_above += winner_of(scores) == truth + 1 ? 1 : 0;
    one_below += winner_of(scores) == truth - 1 ? 1 : 0;
  }

  std::vector<Metric> metrics() const {
    if (samples == 0) return {};
    return {{"top1", scoring::share_of(top1, samples)}, {"top5", scoring::share_of(top5, samples)}};
  }

  int64_t samples = 0;
  int64_t top1 = 0;
  int64_t top5 = 0;
  int64_t one_above = 0;
  int64_t one_below = 0;
};

class ClassScorer final : public Scorer {
 public:
  explicit ClassScorer(const ScorerSetup& setup) : setup_(setup), labels_(setup.settings.labels, setup.engine) {}

  void add(const Results& results, const Results* in_fp32) override {
    for (int64_t i = 0; i < std::ssize(results.samples); ++i, ++next_) {
      const std::string& file = results.samples[i].origin;
      const ClassScores scores = scores_of(results, i);
      if (next_ == 0) read_truth(std::ssize(scores));
      if (std::ssize(scores) != classes_.count) {
        throw Error(ErrorKind::bad_input,
                    fmt::format("'{}' gets {} scores, and the first sample {}", file, scores.size(), classes_.count));
      }
      const std::optional<int64_t> truth = truth_.by_sample.at(next_);
      if (truth) own_.add(scores, *truth);
      if (!truth) scores_.unlabelled.push_back(file);
      if (in_fp32 == nullptr) continue;
      ClassScores exact = scores_of(*in_fp32, i);
      exact.resize(scores.size());
      if (truth) fp32_.add(exact, *truth);
      scores_.changes.push_back(change_of(file, scores, exact));
    }
  }

  Scores finish() override {
    const int64_t shifted = std::max(own_.one_above, own_.one_below);
    if (classes_.count > 2 && shifted > 2 * own_.top1 + 5 && 2 * shifted > own_.samples) {
      setup_.job.listener.warning(fmt::format(
          "for {} of the {} samples the model's class is one {} the label, so the two may count from different numbers",
          shifted, own_.samples, shifted == own_.one_above ? "above" : "below"));
    }
    scores_.samples = own_.samples;
    scores_.metrics = own_.metrics();
    scores_.in_fp32 = fp32_.metrics();
    scores_.missing = truth_.missing;
    return scores_;
  }

 private:
  /// Only a run shows for certain how many classes there are.
  void read_truth(int64_t classes) {
    classes_ = {classes, labels_.of(classes)};
    truth_ = std::filesystem::is_directory(setup_.truth)
                 ? scoring::classes_of_folders(setup_.truth, setup_.index.files(), classes_)
                 : scoring::read_classes(setup_.truth, setup_.index, setup_.samples, classes_);
    if (!truth_.is_in_turn || setup_.index.files().empty()) return;
    setup_.job.listener.warning(fmt::format(
        "'{}' names no files, so its classes go to them in the order of their names", setup_.truth.string()));
  }

  std::string name_of(int64_t class_index) const {
    return classes_.names.empty() ? fmt::format("class {}", class_index) : classes_.names[class_index];
  }

  Change change_of(const std::string& file, ClassScores own, ClassScores exact) const {
    const int64_t winner = winner_of(own);
    const int64_t before = winner_of(exact);
    if (std::ranges::min(exact) < 0 || std::ranges::max(exact) > 1) {
      apply_softmax(own);
      apply_softmax(exact);
    }
    Change change{file, 0,
                  winner == before ? "still " + name_of(winner) : name_of(winner) + ", not " + name_of(before)};
    for (std::size_t i = 0; i < own.size(); ++i)
      change.score = std::max(change.score, std::fmin(std::abs(own[i] - exact[i]), 1));
    return change;
  }

  const ScorerSetup& setup_;
  Labels labels_;
  scoring::Classes classes_;
  scoring::TrueClasses truth_;
  int64_t next_ = 0;
  Tally own_;
  Tally fp32_;
  Scores scores_;
};

}  // namespace

std::unique_ptr<Scorer> class_scorer(const ScorerSetup& setup) { return std::make_unique<ClassScorer>(setup); }

}  // namespace anybatch::cli
