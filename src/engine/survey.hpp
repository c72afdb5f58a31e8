#pragma once

#include <optional>
#include <vector>

#include "engine/batch_rule.hpp"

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

/// Lowers the model once if its sizes are fixed. If not, looks for two sets of sizes that it takes, the first of
/// `shapes` among them. Needs only the rule's inputs.
Survey survey(const onnx::Model& model, const BatchRule& rule, const Options& options);

/// Made-up values, different for each `sample`, that most models accept.
Tensor example_tensor(const Type& type, int64_t sample);

}  // namespace anybatch::engine
