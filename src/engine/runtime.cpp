#include "engine/runtime.hpp"

#include <malloc.h>

#include <algorithm>
#include <atomic>

#include "base/error.hpp"
#include "base/threads.hpp"
#include "engine/destination.hpp"
#include "engine/feed.hpp"
#include "engine/rows.hpp"

namespace anybatch::engine {
namespace {

/// The tensors of a batch's images all exist before it runs. Past this size, the rest of them stay on the host.
constexpr int64_t most_image_bytes_on_gpu = int64_t{1} << 30;

void warn_of_overflow(const Batch& batch, const Outputs& outputs, const Listener& listener) {
  const auto finite = [&](const Given& given) {
    return std::ranges::all_of(given.tensors,
                               [&](const Tensor& x) { return is_finite(batch.gpu.moved_to(Memory::host, x)); });
  };
  for (const auto& [name, tensor] : outputs) {
    if (is_on_gpu(tensor) || is_finite(tensor)) continue;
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

Runtime::Runtime(Blueprint blueprint, const BatchRule& rule, std::shared_ptr<Backend> backend, const Listener& listener)
    : blueprint_(std::move(blueprint)),
      rules_(blueprint_.model, blueprint_.options, rule),
      preprocess_(preprocess_from(blueprint_.options.preprocess)),
      backend_(std::move(backend)),
      gpu_(backend_->gpu_memory()),
      runner_({blueprint_.model, backend_, planner_for(blueprint_.recipe), rule.sizes_vary()}),
      threads_(threads_of(blueprint_.options)) {
  for (const auto& shapes : blueprint_.options.shapes) compile(rule.call_shapes(shapes), listener);
  if (!rule.sizes_vary()) compile(rule.call_shapes({}), listener);
  if (gpu_ && preprocess_) gpu_->prepare_to_resample(listener);
  malloc_trim(0);  // Compiling leaves freed copies of the weights in the heap, where they would count as memory in use.
}

void Runtime::compile(const CallShapes& shapes, const Listener& listener) const {
  if (std::ranges::any_of(rule().inputs, &InputRule::joins_plan_key)) return;
  runner_.first_stage(rule().signature(shapes), listener);
}

void Runtime::with_own_threads(const std::function<void()>& work) const { with_threads(threads_, work); }

Resampler Runtime::resampler() const {
  if (!gpu_ || !preprocess_ || blueprint_.options.max_memory > 0) return resample;
  return [gpu = gpu_, held = std::make_shared<std::atomic<int64_t>>(0)](std::span<const Resampling> resamplings) {
    if (*held > most_image_bytes_on_gpu) return resample(resamplings);
    std::vector<Tensor> tensors = gpu->resample(resamplings);
    for (Tensor& tensor : tensors) {
      *held += std::ssize(tensor.bytes());
      tensor = Tensor(tensor, {nullptr, [tensor, held](const void*) { *held -= std::ssize(tensor.bytes()); }});
    }
    return tensors;
  };
}

Outputs Runtime::run(const Inputs& inputs, const Destination& destination, const Listener& listener) const {
  const GpuAccess gpu{gpu_.get(), destination.stream.value_or(nullptr)};
  const auto is_images = [](const auto& entry) { return std::holds_alternative<std::vector<Image>>(entry.second); };
  const bool has_images = std::ranges::any_of(inputs, is_images);
  Outputs outputs;
  with_own_threads([&] {
    const Batch batch = rules_.check(inputs, preprocess_, gpu, has_images ? resampler() : resample, listener);
    check_destination(destination, rule(), batch);
    outputs = deliver(run(batch, listener, destination), destination, gpu);
    // An output on the host has been waited for already.
    const bool pending = std::ranges::any_of(outputs, is_on_gpu, &Outputs::Entry::second);
    if (pending && (!destination.stream || has_images)) gpu_->wait(gpu.stream);
  });
  return outputs;
}

Outputs Runtime::run(const Batch& batch, const Listener& listener, const Destination& destination) const {
  Calls calls = split(rule(), batch);
  if ((destination.memory == Memory::gpu || !destination.buffers.empty()) && joins_in_place(rule(), batch, calls)) {
    Group& group = calls.groups.front();
    const auto stage = runner_.first_stage(group.signature, listener);
    if (!stage->stage.rest) group.outputs = outputs_in_place(destination, *stage, std::ssize(group.calls), batch.gpu);
  }
  Outputs outputs = join(rule(), batch, calls, runner_.run(calls.groups, listener));
  const Precision precision = blueprint_.recipe.precision;
  if (precision == Precision::fp16 || precision == Precision::int8) warn_of_overflow(batch, outputs, listener);
  return outputs;
}

Report Runtime::report() const {
  const Options& options = blueprint_.options;
  Report report{backend_->device_name(),  options.precision, options.preprocess, inputs(), outputs(),
                describe_batching(rule())};
  const int64_t samples = options.tune_batch.empty() ? 1 : std::ranges::max(options.tune_batch);
  for (const auto& stage : runner_.oldest_stages()) {
    for (LayerInfo& layer : describe_layers(*stage, ceil_div(samples, rule().samples_per_call()))) {
      layer.multiply_adds /= rule().samples_per_call();
      report.layers.push_back(std::move(layer));
    }
    report.weight_bytes += stage->weight_bytes;
    report.bytes_per_sample += ceil_div(stage->bytes_per_call, rule().samples_per_call());
  }
  report.calibration = blueprint_.calibration;
  return report;
}

}  // namespace anybatch::engine
