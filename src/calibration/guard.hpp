#pragma once

#include <map>
#include <string>
#include <vector>

#include "calibration/observe.hpp"
#include "calibration/sensitivity.hpp"
#include "calibration/statistics/fidelity.hpp"

namespace anybatch::engine {

/// How one tensor compares with FP32.
struct Assessment : Similarity {
  /// Its error divided by the allowed error, as a ratio of variances: the worse of its measure and its cosine.
  double excess = 0;
  double noise = 0;              ///< See calibration/statistics/measures.hpp.
  std::size_t worst_sample = 0;  ///< By its cosine.
};
using Findings = std::vector<Assessment>;

struct Measured {
  PrecisionPlan precisions;
  Findings findings;
};

/// Compares precision plans with FP32 on some samples, and raises the precision of layers until a precision plan is
/// close enough.
class AccuracyGuard {
 public:
  /// `tensors` are the ONNX tensors to compare. It keeps as many of the samples as their measures need.
  AccuracyGuard(const TrialSetup& trial, std::vector<SampleTensors> samples, std::vector<std::string> tensors,
                double min_similarity);

  /// On the first `most_samples` samples, or all if that is 0.
  Findings measure(const PrecisionPlan& precisions, std::size_t most_samples = 0) const;
  bool passes(const Findings& findings) const;

  /// How many samples it takes to tell the noisier of two precision plans.
  std::size_t few_samples() const;
  /// The findings on those, with each of a few parts of the model in turn as in `precisions`, and the rest in FP32.
  Findings measure_in_parts(const PrecisionPlan& precisions) const;

  /// Raises the precision of the layers that do the most harm for their work until the plan passes, or of all if it
  /// never does. Those in `failing.precisions.layers` are left alone.
  Measured raised(const Measured& failing) const;

 private:
  struct Layer {
    std::string node;
    bool has_weights = false;  ///< Only such a layer can be INT8.
    bool is_dense = false;     ///< It has weights, and no groups. Only such a layer can be FP8.
    double multiply_adds = 0;
  };
  struct Reference {
    std::vector<Tensor> samples;
    std::optional<quant::Fidelity> fidelity;  ///< A blank measure, which each trial copies.
  };

  void note_layers(const Graph& graph);
  Findings measure(const PrecisionPlan& precisions, std::span<const std::size_t> picks) const;
  double work() const;
  std::vector<Suspect> suspects_among(std::span<const Layer> layers, const PrecisionPlan& accurate, Precision lower,
                                      const Findings& all_lowered) const;
  /// `accurate`, with as many of `layers` in the precision `lower` as still pass. With all of them it fails.
  Measured lowered(const PrecisionPlan& accurate, std::vector<Layer> layers, Precision lower,
                   const Findings& all_lowered) const;

  TrialSetup trial_;
  std::vector<SampleTensors> samples_;
  std::vector<std::string> tensors_;
  double min_similarity_;
  std::size_t step_;  ///< Samples in a run.
  std::map<std::string, Reference> references_;
  std::vector<Layer> layers_;
};

}  // namespace anybatch::engine
