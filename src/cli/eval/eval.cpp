#include <algorithm>

#include "base/error.hpp"
#include "base/text.hpp"
#include "batching/feed.hpp"
#include "cli/console.hpp"
#include "cli/eval/scorer.hpp"
#include "cli/json.hpp"
#include "data/formats.hpp"
#include "engine/access.hpp"

namespace anybatch::cli {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t most_changes_shown = 5;

/// Gives a scorer each batch, with what FP32 makes of it where the engine computes in anything else.
class ScoringSink final : public Sink {
 public:
  ScoringSink(Scorer& scorer, const Engine& engine, const Dataset& dataset, const Listener& listener)
      : scorer_(scorer), dataset_(dataset) {
    const Options& options = engine::options_of(engine);
    if (options.precision != Precision::fp32 || !options.layer_precision.empty())
      fp32_ = engine::in_fp32(engine, listener);
  }

  void add(const Results& results) override {
    if (!fp32_) return scorer_.add(results, nullptr);
    const Results exact = run_samples(*fp32_, dataset_, results.samples, {});
    scorer_.add(results, &exact);
  }

  void finish() override {}

 private:
  Scorer& scorer_;
  const Dataset& dataset_;
  std::optional<Engine> fp32_;
};

Json json_of(const std::vector<Metric>& metrics) {
  Json json = Json::object();
  for (const auto& [name, estimate] : metrics) json[name] = estimate.value;
  for (const auto& [name, estimate] : metrics) json["intervals"][name] = {estimate.low, estimate.high};
  return json;
}

void print_json(const Scores& scores) {
  Json json = {{"samples", scores.samples}};
  json.update(json_of(scores.metrics));
  json["unlabelled"] = scores.unlabelled;
  json["missing"] = scores.missing;
  if (!scores.in_fp32.empty()) {
    json["fp32"] = json_of(scores.in_fp32);
    json["changed"] = Json::array();
    for (const auto& [file, score, what] : scores.changes)
      json["changed"].push_back({{"file", file}, {"change", score}, {"what", what}});
  }
  print(json_text(json) + '\n');
}

void print_text(const Scores& scores, Precision precision) {
  const auto number = [](double value) { return fmt::format("{:.4f}", value); };
  std::vector<std::vector<std::string>> rows = {
      {fmt::format("{} samples", scores.samples), '>' + to_string(precision), ">95% interval"}};
  if (!scores.in_fp32.empty()) rows[0].emplace_back(">fp32");
  for (std::size_t i = 0; i < scores.metrics.size(); ++i) {
    const auto& [name, estimate] = scores.metrics[i];
    rows.push_back({name, number(estimate.value), number(estimate.low) + " to " + number(estimate.high)});
    if (!scores.in_fp32.empty()) rows.back().push_back(number(scores.in_fp32[i].estimate.value));
  }
  print_table(rows);
  if (scores.changes.empty()) return;
  rows = {{"changed most against fp32", ">score", ""}};
  for (const auto& [file, score, what] : scores.changes) rows.push_back({file, number(score), what});
  print("\n");
  print_table(rows);
}

void warn_of(const std::vector<std::string>& files, std::string_view problem, const Listener& listener) {
  if (!files.empty()) listener.warning(fmt::format("{} not scored, {}: {}", files.size(), problem, quoted_list(files)));
}

}  // namespace

void eval(const Job& job, const RunSettings& settings, fs::path truth) {
  check_outputs(job, {}, truth);
  const std::vector<DataSource> sources = parse_sources(job.data);
  const bool is_one_folder = sources.size() == 1 && fs::is_directory(sources[0].path);
  if (truth.empty() && !is_one_folder) {
    throw Error(ErrorKind::bad_option, "there is nothing to score the samples by",
                "give --truth, or as DATA one folder that has a folder for each class");
  }
  if (std::error_code absent; truth.empty() || (is_one_folder && fs::equivalent(truth, sources[0].path, absent)))
    truth = sources[0].path;

  const Engine engine = Engine::load(job.model, job.options, job.listener);
  const Dataset dataset = engine::open_dataset(job.data, engine.inputs(), engine.report().preprocess, job.listener);
  if (dataset.size() == 0) throw Error(ErrorKind::bad_input, "there are no samples to score");
  std::vector<std::string> files = files_of(sources);
  if (std::ssize(files) != dataset.size() || dataset.uniform()) files.clear();
  const ScorerSetup setup{job, settings, truth, engine, dataset.size(), scoring::FileIndex(std::move(files))};
  const std::unique_ptr<Scorer> scorer =
      settings.detect || extension_of(truth) == ".json" ? box_scorer(setup) : class_scorer(setup);
  const std::unique_ptr<Sink> sink = std::make_unique<ScoringSink>(*scorer, engine, dataset, job.listener);
  run_into({&sink, 1}, engine, dataset, job, settings);

  Scores scores = scorer->finish();
  if (scores.samples == 0)
    throw Error(ErrorKind::bad_input, fmt::format("'{}' labels none of the samples", truth.string()));
  std::erase_if(scores.changes, [](const Change& change) { return change.score <= 0; });
  std::ranges::stable_sort(scores.changes, std::greater(), &Change::score);
  scores.changes.resize(std::min(scores.changes.size(), most_changes_shown));
  warn_of(scores.unlabelled, "for want of a label", job.listener);
  warn_of(scores.missing, "since the label has no sample", job.listener);
  job.json ? print_json(scores) : print_text(scores, engine::options_of(engine).precision);
}

}  // namespace anybatch::cli
