#pragma once

#include <map>
#include <string>
#include <vector>

#include "calibration/comparison.hpp"
#include "calibration/observe.hpp"
#include "calibration/sensitivity.hpp"

namespace anybatch::engine {

using Findings = std::vector<Assessment>;

struct Measured {
  PrecisionPlan precisions;
  Findings findings;
};

/// Compares precision plans with FP32 on some samples, and raises the precision of layers until a precision plan is
/// close enough.
class AccuracyGuard {
 public:
  /// It keeps as many of the first samples as the checkpoints' measures need, and runs them in FP32. An `observer`
  /// looks on, and so need not run those again.
  AccuracyGuard(const TrialSetup& trial, std::vector<SampleTensors> samples, const Checkpoints& checkpoints,
                double min_similarity, Observer* observer);

  std::size_t samples_kept() const { return samples_.size(); }
  bool passes(const Findings& findings) const;

  /// On just enough samples to show roughly where a precision plan stands, or the noisier of two.
  Findings glance_at(const PrecisionPlan& precisions) const;
  /// On fewer still, with each of a few parts of the model in turn as in `precisions`, and the rest in FP32.
  Findings measure_in_parts(const PrecisionPlan& precisions) const;

  /// Raises the precision of the layers that do the most harm for their work until the plan passes, or of all if it
  /// never does. Those in `precisions.layers` are left alone.
  Measured guarded(const PrecisionPlan& precisions) const;

 private:
  struct Layer {
    std::string node;
    bool has_weights = false;  ///< Only such a layer can be INT8.
    bool is_dense = false;     ///< It has weights, and no groups. Only such a layer can be FP8.
    bool is_stem = false;      ///< It is dense, has a window, and no product comes before it.
    double multiply_adds = 0;
  };
  class Trial;

  void note_layers(const Graph& graph);
  double work() const;
  /// For a trial of a group of layers.
  std::size_t few_samples() const;
  /// For a glance.
  std::size_t some_samples() const;
  Findings measure_on_few(const PrecisionPlan& precisions) const;
  /// On all samples, unless it `may_stop` and a glance shows that it fails by far.
  Measured measured(const PrecisionPlan& precisions, bool may_stop = false) const;
  PrecisionPlan with_integer_stems(const PrecisionPlan& precisions, std::span<const Layer> free) const;
  std::vector<Suspect> suspects_among(std::span<const Layer> layers, const Measured& failing) const;
  /// `failing`, with as few of `layers` in the precision `higher` as make it pass, or else with all.
  Measured raised(const Measured& failing, std::vector<Layer> layers, Precision higher) const;

  TrialSetup trial_;
  std::vector<SampleTensors> samples_;
  std::vector<std::string> tensors_;
  double min_similarity_;
  std::size_t step_;  ///< Samples in a run.
  std::vector<Reference> references_;
  std::vector<Layer> layers_;
};

}  // namespace anybatch::engine
