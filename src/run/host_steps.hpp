#pragma once

#include "run/calls.hpp"
#include "run/nested_plans.hpp"
#include "run/stage_cache.hpp"

namespace anybatch::engine {

/// A group that has been through a stage.
struct Staged {
  std::shared_ptr<const CompiledStage> compiled;
  const Group* group;
  std::vector<Tensor> outputs;
};

/// Whether call number `call` of the group broke none of its stage's assumptions.
bool is_of_use(const Staged& staged, int64_t call);
/// What that call gave for one output, cut to its counts.
Tensor output_of_call(const Staged& staged, std::size_t output, int64_t call);

/// One call's host step, and the stage that it followed.
struct TakenStep {
  int64_t call;
  const Staged* after;
  onnx::HostStep step;
};

/// Runs the loops that some host steps have come to. False if the steps are not to go on.
using LoopRunner = std::function<bool(std::span<const Looper>)>;

/// The host steps of all their calls that are of use, run in parallel, in the order of the calls. They refer to
/// `staged`.
std::vector<TakenStep> run_host_steps(std::span<const Staged> staged, const LoopRunner& run_loops);

/// What the unfinished steps hand to their next stages: a group for each, and the first of its steps.
std::pair<std::vector<Group>, std::vector<const TakenStep*>> next_groups(std::span<const TakenStep> steps);

}  // namespace anybatch::engine
