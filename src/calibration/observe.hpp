#pragma once

#include <map>
#include <set>

#include "calibration/sample_store.hpp"
#include "calibration/statistics/statistics.hpp"
#include "passes/int8/byte_values.hpp"
#include "run/precision_plan.hpp"

namespace anybatch::engine {

/// What it takes to try precision plans on a model.
struct TrialSetup {
  const onnx::Model& model;
  const BatchRule& rule;
  std::shared_ptr<Backend> backend;
  const Listener& listener;

  Runner runner(PrecisionPlan precisions, Watch watch = {}, std::vector<std::string> taps = {}) const;
  /// The listener without progress reports, since each compile and run is only a small step of calibration.
  Listener quiet() const;
};

struct Screening {
  /// The samples to measure accuracy on. They are picked by hash, so the user's order does not matter.
  std::vector<SampleTensors> chosen;
  std::vector<int64_t> places;              ///< Of those, among all.
  std::map<std::string, float> magnitudes;  ///< The largest of each float input, in all samples.
};

/// Refuses samples that hold NaN or Inf, and warns of those that cannot stand for real data.
Screening screen_samples(const SampleStore& samples, const BatchRule& rule, const Listener& listener);

/// What the model's tensors hold when it runs on some samples in FP32.
struct Observations {
  ChannelShares shares;
  std::map<std::string, quant::Histogram> histograms;  ///< With each channel divided by its share.
  std::vector<std::string> running_order;              ///< Of the tensors that have histograms.
  std::map<std::string, std::vector<float>> input_means;
  std::map<std::string, float> smoothness;  ///< As in `Range`.

  Calibration calibration(CalibMethod method) const;
};

/// Sees all samples twice: first for the extremes, which fix the bins and the shares, and then for the histograms.
class Observer {
 public:
  Observer(const TrialSetup& trial, const SampleStore& samples) : trial_(trial), samples_(samples) {}

  /// With these, another's runs in FP32 give it its first sight of some samples.
  NamedValues watch(const Graph& graph);
  Watcher watcher();
  int64_t samples_at_once() const;

  /// Has its first sight of the samples that were not `seen` in that way. The histograms are left empty, which is
  /// enough for `minmax` in FP8.
  Observations extremes(const std::set<int64_t>& seen = {});
  void fill_histograms(Observations& observations);

 private:
  /// What a watched value is: a tensor that needs a range, or the channel means of a layer's input.
  struct Subject {
    enum class Kind : std::uint8_t { tensor, input_means };

    Kind kind;
    std::string name;                ///< Of the tensor or the node.
    std::optional<Readers> readers;  ///< Of a tensor whose channels may have shares.
  };

  void run(std::string_view task, const std::set<int64_t>& skipped, const Watcher& watcher);

  const TrialSetup& trial_;
  const SampleStore& samples_;
  Runner runner_ = trial_.runner({}, [this](const Graph& graph) { return watch(graph); });
  std::map<std::string, Subject> subjects_;
  std::vector<std::string> running_order_;
  std::map<std::string, quant::Extremes> extremes_;
  std::map<std::string, quant::ColumnStatistics> channels_;
  std::map<std::string, quant::ColumnMeans> means_;
  std::map<std::string, Readers> balanced_;
};

/// With histograms for the given `shares`.
Observations observe(const TrialSetup& trial, const SampleStore& samples, const ChannelShares& shares);

}  // namespace anybatch::engine
