#pragma once

#include <map>
#include <string>
#include <vector>

#include "engine/observe.hpp"

namespace anybatch::engine {

/// Compares recipes with FP32 on some samples, and raises the precision of layers until a recipe is close enough.
class AccuracyGuard {
 public:
  /// `tensors` are the ONNX tensors to compare.
  AccuracyGuard(const Bench& bench, std::vector<SampleTensors> samples, std::vector<std::string> tensors);

  /// On the first `most_samples` samples, or all if that is 0.
  std::vector<Similarity> measure(const Recipe& recipe, std::size_t most_samples = 0) const;

  /// Raises as few of the most sensitive layers as will do, or all if none will. It leaves alone those that
  /// `recipe.layers` has already.
  Recipe raised(Recipe recipe, double min_similarity) const;

 private:
  struct Layer {
    std::string node;
    bool has_weights = false;  ///< Only such a layer can be INT8.
    double multiply_adds = 0;
  };

  std::vector<Layer> by_sensitivity(const Recipe& accurate, std::vector<Layer> layers, Precision lower) const;
  /// `accurate`, with all of `layers` that `min_similarity` allows in the precision `lower`.
  Recipe lowered(const Recipe& accurate, const std::vector<Layer>& layers, Precision lower,
                 double min_similarity) const;
  void note_layers(const Graph& graph);

  Bench bench_;
  std::vector<SampleTensors> samples_;
  std::vector<std::string> tensors_;
  std::size_t step_;                                      ///< Samples in a run.
  std::map<std::string, std::vector<Tensor>> reference_;  ///< By tensor and sample.
  std::vector<Layer> layers_;
};

/// The tensor that is least like FP32's.
Similarity worst_of(const std::vector<Similarity>& similarities);

}  // namespace anybatch::engine
