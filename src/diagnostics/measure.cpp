#include "diagnostics/measure.hpp"

#include <chrono>
#include <numeric>

#include "base/error.hpp"
#include "base/rows.hpp"
#include "batching/judge/survey.hpp"
#include "calibration/calibrated_inputs.hpp"
#include "engine/engine_state.hpp"

namespace anybatch::engine {
namespace {

/// Calls `measure(calls, their first stage, its bindings)` with the engine's threads.
template <class Measure>
void with_first_stage(const EngineState& state, const Inputs& inputs, const Measure& measure) {
  state.with_own_threads([&] {
    const Batch batch = check_inputs(state.rule(), inputs, state.preprocess());
    const Calls calls = split(state.rule(), batch);
    if (batch.samples == 0 || calls.groups.size() != 1) {
      throw Error(ErrorKind::bad_input, "timing needs at least one sample, and samples of one size");
    }
    const Group& group = calls.groups.front();
    const auto compiled = state.runner().stages().first(group.signature, {});
    std::vector<Tensor> outputs = compiled->allocate(std::ssize(group.calls));
    measure(calls, *compiled, bind(std::ssize(group.calls), group.inputs, outputs));
  });
}

std::vector<double> time_whole_runs(const EngineState& state, const Calls& calls, int repeats) {
  using Clock = std::chrono::steady_clock;
  state.runner().run(calls.groups, {});  // Compiles the later stages.
  std::vector<double> seconds(repeats);
  for (double& each : seconds) {
    const Clock::time_point start = Clock::now();
    state.runner().run(calls.groups, {});
    each = std::chrono::duration<double>(Clock::now() - start).count();
  }
  return seconds;
}

}  // namespace

std::map<std::string, Tensor> example_inputs(const Engine& engine, int64_t batch) {
  const BatchRule& rule = EngineState::of(engine).rule();
  if (!rule.example) {
    throw Error(ErrorKind::bad_option, "the model's inputs have free sizes, and it takes none of the usual ones",
                "give sizes with shapes");
  }
  std::map<std::string, Tensor> inputs;
  for (std::size_t i = 0; i < rule.inputs.size(); ++i) {
    const InputRule& input = rule.inputs[i];
    Shape shape = rule.example->at(i);
    if (!input.shared())
      shape = input.stacked() ? with_axis(shape, 0, batch) : resized(shape, input.batch_axis.axis, batch);
    inputs[input.name] = example_tensor({input.dtype, shape}, static_cast<int64_t>(i));
  }
  shrink_into_range(inputs, EngineState::of(engine).blueprint().precisions.calibration);
  return inputs;
}

int64_t timing_batch(const Engine& engine) {
  const BatchRule& rule = EngineState::of(engine).rule();
  if (!rule.example) return 0;
  return rule.batching == Batching::one_only || rule.batching == Batching::single_call ? 1 : 16;
}

std::vector<double> time_runs(const Engine& engine, const Inputs& inputs, int repeats) {
  const EngineState& state = EngineState::of(engine);
  std::vector<double> seconds;
  with_first_stage(state, inputs, [&](const Calls& calls, const CompiledStage& first, const Bindings& bindings) {
    seconds =
        first.stage.rest ? time_whole_runs(state, calls, repeats) : first.executable->time_runs(bindings, repeats);
  });
  return seconds;
}

std::vector<LayerTime> time_layers(const Engine& engine, const Inputs& inputs) {
  const EngineState& state = EngineState::of(engine);
  std::vector<LayerTime> times;
  with_first_stage(state, inputs, [&](const Calls& calls, const CompiledStage& first, const Bindings& bindings) {
    std::vector<double> seconds = first.executable->time_kernels(bindings);
    // All that follows the first stage counts as one step.
    if (first.stage.rest) {
      const double whole = time_whole_runs(state, calls, 1).front();
      seconds.push_back(std::max(whole - std::reduce(seconds.begin(), seconds.end()), 0.0));
    }
    std::vector<LayerInfo> layers = describe_layers(first, bindings.batch);
    for (const double time : seconds) times.push_back({std::move(layers.at(times.size())), time});
  });
  return times;
}

}  // namespace anybatch::engine
