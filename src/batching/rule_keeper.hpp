#pragma once

#include <atomic>
#include <mutex>

#include "anybatch/listener.hpp"
#include "batching/batch.hpp"

namespace anybatch::engine {

/// Holds an engine's batch rule, and finishes at run time what the build could not judge: a model that accepted none of
/// the guessed sizes, and each new value of the shared inputs that decide shapes. Thread-safe.
class RuleKeeper {
 public:
  /// `model` and `options` must outlive it.
  RuleKeeper(const onnx::Model& model, const Options& options, const BatchRule& rule)
      : model_(model), options_(options), built_(rule) {}

  // A pending rule is replaced once. References that were returned before then stay valid.
  const BatchRule& rule() const { return current_.load()->rule; }
  const std::vector<TensorInfo>& inputs() const { return current_.load()->inputs; }
  const std::vector<TensorInfo>& outputs() const { return current_.load()->outputs; }

  /// As `check_inputs`, by the rule that holds for these inputs.
  Batch check(const Inputs& inputs, const std::optional<Preprocess>& preprocess, const GpuAccess& gpu,
              const Resampler& resampler, const Listener& listener) const;

 private:
  struct Reading {
    explicit Reading(BatchRule settled);

    BatchRule rule;
    std::vector<TensorInfo> inputs;
    std::vector<TensorInfo> outputs;
  };

  void settle(const Batch& batch, const Listener& listener) const;
  bool mixes_for_values_of(const Batch& batch) const;

  const onnx::Model& model_;
  const Options& options_;
  Reading built_;
  mutable std::mutex mutex_;
  mutable std::optional<Reading> settled_;
  mutable std::atomic<const Reading*> current_ = &built_;
  mutable std::map<std::string, bool> mixes_by_values_;
};

}  // namespace anybatch::engine
