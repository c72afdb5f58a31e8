#pragma once

#include "anybatch/listener.hpp"
#include "engine/batch_rule.hpp"

namespace anybatch::engine {

/// Finds out whether the model's rows mix as it is written, by running it on made-up samples: in FP32 on the CPU, so
/// that the verdict is the same for every engine of the model.
Batching probe(const onnx::Model& model, const BatchRule& rule, const Options& options, const Listener& listener);

}  // namespace anybatch::engine
