#pragma once

#include "anybatch/listener.hpp"
#include "batching/judge/probe.hpp"

// Decides what one sample of a model is, by the rule in docs/batching.md.
namespace anybatch::engine {

/// Finds each tensor's batch axis, and whether the rows along it are independent of each other.
Verdict judge(const onnx::Model& given, const Options& options, const Listener& listener);

/// The same for the inputs of `rule`, at the sizes and values of a run. It is still pending if the model cannot run
/// even one of that run's `samples`.
Verdict judge_run(const onnx::Model& model, const BatchRule& rule, const Signature& call,
                  std::span<const ProbeSample> samples, const Listener& listener);

}  // namespace anybatch::engine
