#pragma once

#include <optional>
#include <vector>

#include "batching/batch_rule.hpp"

namespace anybatch::engine {

/// What lowering the model shows of its outputs.
struct Survey {
  struct Output {
    std::optional<Type> type;  ///< With -1 for a size that follows the inputs' sizes.
    bool late = false;         ///< It comes after a host step, so only a run shows its type.
  };
  std::optional<CallShapes> example;
  std::vector<Output> outputs;
};

/// Lowers the model at its fixed sizes, else at the first entry of `shapes`, else at the first guess that it accepts.
/// It reads only the rule's inputs.
Survey survey(const onnx::Model& model, const BatchRule& rule, const Options& options);

/// Signatures to judge the model with, at the same sizes as `survey`: one, or one for each trial value of the shared
/// inputs that decide shapes. Empty if the model accepts none of the guessed sizes.
std::vector<Signature> examples_for(const onnx::Model& model, const BatchRule& rule, const Options& options);

/// Nothing if the model does not take these sizes or values.
std::optional<onnx::Stage> try_lowering(const onnx::Model& model, const Signature& signature);

/// The range of synthetic values. Most models accept the default. Bytes and booleans always use their full range.
struct ValueRange {
  float low = 0;
  float high = 1;
  /// The range of integers wider than a byte, which may be indices.
  int64_t first = 0;
  int64_t last = 1;
};

/// Made-up values, different for each `seed`.
Tensor example_tensor(const Type& type, int64_t seed, const ValueRange& range = {});

}  // namespace anybatch::engine
