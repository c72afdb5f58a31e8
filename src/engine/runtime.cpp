#include "engine/runtime.hpp"

#include <malloc.h>

#include <algorithm>

#include "base/error.hpp"
#include "base/threads.hpp"
#include "engine/feed.hpp"
#include "engine/rows.hpp"

namespace anybatch::engine {
namespace {

void warn_of_overflow(const Batch& batch, const Outputs& outputs, const Listener& listener) {
  const auto finite = [](const Given& given) { return std::ranges::all_of(given.tensors, is_finite); };
  for (const auto& [name, tensor] : outputs) {
    if (is_finite(tensor)) continue;
    if (!std::ranges::all_of(batch.inputs, finite)) return;
    return listener.warning(fmt::format(
        "output '{}' holds NaN or Inf though the inputs are finite, so a layer may overflow FP16. `anybatch verify` "
        "names it; build with calib samples, or pin it to fp32 with layer_precision",
        name));
  }
}

}  // namespace

int threads_of(const Options& options) { return options.threads > 0 ? options.threads : available_threads(); }

std::vector<LayerInfo> describe_layers(const CompiledStage& compiled, int64_t calls) {
  std::vector<LayerInfo> layers = compiled.layers;
  const std::vector<std::string> kernels = compiled.executable->kernel_names(calls);
  for (std::size_t i = 0; i < layers.size(); ++i) layers[i].kernel = kernels.at(i);
  if (compiled.stage.rest) layers.push_back({.operation = "data-dependent steps", .kernel = "host"});
  return layers;
}

Runtime::Runtime(Blueprint blueprint, BatchRule rule, std::shared_ptr<Backend> backend, const Listener& listener)
    : blueprint_(std::move(blueprint)),
      rule_(std::move(rule)),
      preprocess_(preprocess_from(blueprint_.options.preprocess)),
      backend_(std::move(backend)),
      runner_({blueprint_.model, backend_, planner_for(blueprint_.recipe), rule_.sizes_vary()}),
      inputs_(rule_.inputs.begin(), rule_.inputs.end()),
      outputs_(rule_.outputs.begin(), rule_.outputs.end()),
      threads_(threads_of(blueprint_.options)) {
  for (const auto& shapes : blueprint_.options.shapes) compile(rule_.call_shapes(shapes), listener);
  if (!rule_.sizes_vary()) compile(rule_.call_shapes({}), listener);
  malloc_trim(0);  // Compiling leaves freed copies of the weights in the heap, where they would count as memory in use.
}

void Runtime::compile(const CallShapes& shapes, const Listener& listener) const {
  if (std::ranges::any_of(rule_.inputs, &InputRule::joins_plan_key)) return;
  runner_.first_stage(rule_.signature(shapes), listener);
}

void Runtime::with_own_threads(const std::function<void()>& work) const { with_threads(threads_, work); }

Outputs Runtime::run(const Inputs& inputs, const Listener& listener) const {
  Outputs outputs;
  with_own_threads([&] { outputs = run(check_inputs(rule_, inputs, preprocess_), listener); });
  return outputs;
}

Outputs Runtime::run(const Batch& batch, const Listener& listener) const {
  const Calls calls = split(rule_, batch);
  Outputs outputs = join(rule_, batch, calls, runner_.run(calls.groups, listener));
  const Precision precision = blueprint_.recipe.precision;
  if (precision == Precision::fp16 || precision == Precision::int8) warn_of_overflow(batch, outputs, listener);
  return outputs;
}

Report Runtime::report() const {
  const Options& options = blueprint_.options;
  Report report{backend_->device_name(), options.precision, options.preprocess, inputs_, outputs_,
                describe_batching(rule_)};
  const int64_t samples = options.tune_batch.empty() ? 1 : std::ranges::max(options.tune_batch);
  for (const auto& stage : runner_.oldest_stages()) {
    for (LayerInfo& layer : describe_layers(*stage, ceil_div(samples, rule_.samples_per_call()))) {
      layer.multiply_adds /= rule_.samples_per_call();
      report.layers.push_back(std::move(layer));
    }
    report.weight_bytes += stage->weight_bytes;
    report.bytes_per_sample += ceil_div(stage->bytes_per_call, rule_.samples_per_call());
  }
  report.calibration = blueprint_.calibration;
  return report;
}

}  // namespace anybatch::engine
