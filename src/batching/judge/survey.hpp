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

/// Lowers the model for its fixed sizes, else the first of `shapes`, else the first usual ones that it takes. Needs
/// only the rule's inputs.
Survey survey(const onnx::Model& model, const BatchRule& rule, const Options& options);

/// Calls to judge the model by, at such sizes: one, or one for each made-up value that it takes for the shared inputs
/// that decide shapes. Empty if it takes none of the usual sizes.
std::vector<Signature> examples_for(const onnx::Model& model, const BatchRule& rule, const Options& options);

/// Nothing if the model does not take these sizes or values.
std::optional<onnx::Stage> try_lowering(const onnx::Model& model, const Signature& signature);

/// By default, values that most models accept. Bytes and booleans always take all of theirs.
struct ValueRange {
  float low = 0;
  float high = 1;
  /// Of wider integers, which may be indices.
  int64_t first = 0;
  int64_t last = 1;
};

/// Made-up values, different for each `seed`.
Tensor example_tensor(const Type& type, int64_t seed, const ValueRange& range = {});

}  // namespace anybatch::engine
