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

/// What a caller gave for one input, checked. The memory may be the caller's.
struct Given {
  /// One that holds all samples, or one for each. A batched input's have the batch on `axis`.
  std::vector<Tensor> tensors;
  int axis = 0;
  bool listed = false;
};

struct Batch {
  int64_t samples = 0;
  std::vector<Given> inputs;  ///< In the model's order.
  bool bare = false;          ///< One sample without its new axis, whose outputs come bare too.
  GpuAccess gpu;
  /// The rows can be nothing but samples: an input that is fixed at one row has them too.
  bool rows_are_samples = false;
};

/// The refusal of several rows that the model mixes, with the option for each reading.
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

/// Whether `join` will only give new shapes to what the calls wrote, if they take one stage.
bool joins_in_place(const BatchRule& rule, const Batch& batch, const Calls& calls);
Outputs join(const BatchRule& rule, const Batch& batch, const Calls& calls, const Results& results);

}  // namespace anybatch::engine
