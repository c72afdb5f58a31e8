#pragma once

#include "anybatch/listener.hpp"
#include "batching/judge/probe.hpp"

// What is a sample: the rule that docs/batching.md states.
namespace anybatch::engine {

/// Finds each tensor's batch axis, and whether the model keeps the rows along it apart.
Verdict judge(const onnx::Model& model, const Options& options, const Listener& listener);

/// The same for the inputs of `rule`, at the sizes and values of a run. It is still pending if the model cannot run
/// even one of that run's `samples`.
Verdict judge_run(const onnx::Model& model, const BatchRule& rule, const Signature& call,
                  std::span<const ProbeSample> samples, const Listener& listener);

}  // namespace anybatch::engine
