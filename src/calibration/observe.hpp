#pragma once

#include <map>
#include <set>

#include "calibration/sample_store.hpp"
#include "calibration/statistics/statistics.hpp"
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

/// Runs all samples twice: first for the extremes, which fix the bins and, unless they are given, the `shares`; and
/// then for the histograms.
Observations observe(const TrialSetup& trial, const SampleStore& samples,
                     const std::optional<ChannelShares>& shares = {});

}  // namespace anybatch::engine
