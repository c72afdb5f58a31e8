#pragma once

#include <memory>
#include <string>
#include <vector>

#include "cli/results.hpp"
#include "diagnostics/scoring/estimate.hpp"
#include "diagnostics/scoring/file_index.hpp"

// The tasks that `anybatch eval` can score.
namespace anybatch::cli {

struct Metric {
  std::string name;
  scoring::Estimate estimate;
};

/// How a sample's result differs from FP32's.
struct Change {
  std::string file;
  double score = 0;  ///< The most that the score of a class or an object moved.
  std::string what;
};

struct Scores {
  std::int64_t samples = 0;  ///< Those with a label.
  std::vector<Metric> metrics;
  std::vector<Metric> in_fp32;
  std::vector<Change> changes;
  std::vector<std::string> unlabelled;
  std::vector<std::string> missing;
};

struct ScorerSetup {
  const Job& job;
  const RunSettings& settings;
  const std::filesystem::path& truth;
  const Engine& engine;
  std::int64_t samples;
  scoring::FileIndex index;  ///< It has no files where the samples are rows of arrays.
};

class Scorer {
 public:
  virtual ~Scorer() = default;
  /// The next samples. `in_fp32` is null for all of them or for none.
  virtual void add(const Results& results, const Results* in_fp32) = 0;
  virtual Scores finish() = 0;
};

/// Top-1 and top-5.
std::unique_ptr<Scorer> class_scorer(const ScorerSetup& setup);
/// COCO's AP.
std::unique_ptr<Scorer> box_scorer(const ScorerSetup& setup);

}  // namespace anybatch::cli
