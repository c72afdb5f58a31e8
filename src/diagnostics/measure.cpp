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
void with_first_stage(const Runtime& runtime, const Inputs& inputs, const Measure& measure) {
  runtime.with_own_threads([&] {
    const Batch batch = check_inputs(runtime.rule(), inputs, runtime.preprocess());
    const Calls calls = split(runtime.rule(), batch);
    if (batch.samples == 0 || calls.groups.size() != 1) {
      throw Error(ErrorKind::bad_input, "timing needs at least one sample, and samples of one size");
    }
    const Group& group = calls.groups.front();
    const auto compiled = runtime.runner().stages().first(group.signature, {});
    std::vector<Tensor> outputs = compiled->allocate(std::ssize(group.calls));
    measure(calls, *compiled, bind(std::ssize(group.calls), group.inputs, outputs));
  });
}

std::vector<double> time_whole_runs(const Runtime& runtime, const Calls& calls, int repeats) {
  using Clock = std::chrono::steady_clock;
  runtime.runner().run(calls.groups, {});  // Compiles the later stages.
  std::vector<double> seconds(repeats);
  for (double& each : seconds) {
    const Clock::time_point start = Clock::now();
    runtime.runner().run(calls.groups, {});
    each = std::chrono::duration<double>(Clock::now() - start).count();
  }
  return seconds;
}

}  // namespace

std::map<std::string, Tensor> example_inputs(const Engine& engine, int64_t batch) {
  const BatchRule& rule = Runtime::of(engine).rule();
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
  shrink_into_range(inputs, Runtime::of(engine).blueprint().recipe.calibration);
  return inputs;
}

int64_t timing_batch(const Engine& engine) {
  const BatchRule& rule = Runtime::of(engine).rule();
  if (!rule.example) return 0;
  return rule.batching == Batching::one_only || rule.batching == Batching::single_call ? 1 : 16;
}

std::vector<double> time_runs(const Engine& engine, const Inputs& inputs, int repeats) {
  const Runtime& runtime = Runtime::of(engine);
  std::vector<double> seconds;
  with_first_stage(runtime, inputs, [&](const Calls& calls, const CompiledStage& first, const Bindings& bindings) {
    seconds =
        first.stage.rest ? time_whole_runs(runtime, calls, repeats) : first.executable->time_runs(bindings, repeats);
  });
  return seconds;
}

std::vector<LayerTime> time_layers(const Engine& engine, const Inputs& inputs) {
  const Runtime& runtime = Runtime::of(engine);
  std::vector<LayerTime> times;
  with_first_stage(runtime, inputs, [&](const Calls& calls, const CompiledStage& first, const Bindings& bindings) {
    std::vector<double> seconds = first.executable->time_kernels(bindings);
    // All that follows the first stage counts as its host step.
    if (first.stage.rest) {
      const double whole = time_whole_runs(runtime, calls, 1).front();
      seconds.push_back(std::max(whole - std::reduce(seconds.begin(), seconds.end()), 0.0));
    }
    for (LayerInfo& layer : describe_layers(first, bindings.batch)) {
      times.push_back({std::move(layer), seconds.at(times.size())});
    }
  });
  return times;
}

}  // namespace anybatch::engine
