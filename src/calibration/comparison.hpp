#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "anybatch/report.hpp"
#include "calibration/nodes.hpp"
#include "calibration/statistics/accuracy.hpp"
#include "calibration/statistics/detections.hpp"

// Comparing a tensor's samples with FP32's.
namespace anybatch::engine {

/// How one tensor compares with FP32.
struct Assessment : Similarity {
  /// Its error divided by the allowed error, as a ratio of variances: the worse of its measure and its cosine.
  double excess = 0;
  double noise = 0;              ///< See calibration/statistics/measures.hpp.
  std::size_t worst_sample = 0;  ///< By its cosine.
};

/// A tensor's samples in FP32, and how another precision's are held to them.
struct Reference {
  std::string name;
  std::vector<Tensor> samples;
  quant::Fidelity fidelity;  ///< A blank measure, which each comparison copies.
  /// How many times the usual variance of the error is allowed: by that measure, and by the cosine.
  double slack = 1;
  double cosine_slack = 1;
  /// If it has a row for each of a detector's anchors, those that give detections. They get no slack.
  std::optional<quant::RowChoice> detections;
};

/// Finds the scores and boxes of a detector's heads, and has them judged by the anchors that give detections. The
/// background's boxes and classes are never read, nor were they trained, and they err many times as much.
void single_out_detections(std::vector<Reference>& references, const Checkpoints& checkpoints);

class Comparer {
 public:
  explicit Comparer(const Reference& reference);

  void add(std::size_t sample, const Tensor& tensor);
  Assessment finding(double min_similarity) const;

 private:
  struct Tally {
    quant::Fidelity fidelity;
    quant::Agreement cosines;
    std::size_t worst_sample = 0;
    /// The cosine of two scalars is only their sign, and that of a few logits near a tie may be anything. So all
    /// samples of so small a tensor form one vector.
    bool is_small = true;
    std::vector<float> numbers;
    std::vector<float> exact_numbers;

    void add(std::size_t sample, std::span<const float> own, std::span<const float> exact, const Shape& shape);
    Assessment finding(double min_similarity, double min_cosine) const;
  };

  const Reference* reference_;
  Tally whole_;
  std::optional<Tally> detections_;
};

}  // namespace anybatch::engine
