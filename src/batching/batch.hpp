#pragma once

#include <optional>
#include <vector>

#include "anybatch/batch.hpp"
#include "anybatch/error.hpp"
#include "batching/batch_rule.hpp"
#include "data/images/resize.hpp"
#include "run/calls.hpp"

// From a caller's tensors to calls of the model (split.cpp), and back (join.cpp).
namespace anybatch::engine {

/// One input of a run, after checking. Its tensors may point into the caller's memory.
struct Given {
  /// One tensor for the whole batch or, if `listed`, one for each sample. Their batch axis is `axis`.
  std::vector<Tensor> tensors;
  int axis = 0;
  bool listed = false;
};

struct Batch {
  int64_t samples = 0;
  std::vector<Given> inputs;  ///< In the model's order.
  bool bare = false;          ///< One sample was given without a batch axis, so its outputs get none either.
  GpuAccess gpu;
  /// The rows must be samples, because an input whose batch is fixed at 1 was given as many.
  bool rows_are_samples = false;
};

/// The error for a batch whose rows the model mixes. Its hint has the `batch_axis` for each possible meaning.
Error mixed_rows(const BatchRule& rule, int64_t rows);

/// Throws an error that names the cause unless `inputs` fits the model.
Batch check_inputs(const BatchRule& rule, const Inputs& inputs, const std::optional<Preprocess>& preprocess,
                   const GpuAccess& gpu = {}, const Resampler& resampler = resample);

struct Calls {
  std::vector<Group> groups;
  /// For each sample, the next one in the same call, or -1. Empty if each call has one sample.
  std::vector<int64_t> next_sample;
};

/// Copies nothing where a tensor already lies as the calls need it.
Calls split(const BatchRule& rule, const Batch& batch);

/// Whether `join` only reshapes what the calls wrote and copies nothing, given a model of one stage.
bool joins_in_place(const BatchRule& rule, const Batch& batch, const Calls& calls);
Outputs join(const BatchRule& rule, const Batch& batch, const Calls& calls, const Results& results);

}  // namespace anybatch::engine
