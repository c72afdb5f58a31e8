#include "engine/engine_state.hpp"

#include <malloc.h>

#include <algorithm>
#include <atomic>

#include "base/error.hpp"
#include "base/system/threads.hpp"
#include "base/text.hpp"
#include "batching/destination.hpp"
#include "batching/feed.hpp"
#include "calibration/calibrated_inputs.hpp"
#include "onnx/stages/body.hpp"
#include "run/device.hpp"

namespace anybatch::engine {
namespace {

/// The tensors of a batch's images all exist before it runs. Past this size, the rest of them stay on the host.
constexpr int64_t most_image_bytes_on_gpu = int64_t{1} << 30;

std::string overflow_warning(const std::set<std::string>& layers, std::string_view outcome) {
  return fmt::format(
      "a sample overflowed FP16 at {}, {}. Pin {} to fp32 with layer_precision, or build with calib samples",
      quoted_list(layers), outcome, layers.size() > 1 ? "those layers" : "that layer");
}

std::string outlier_warning(const std::string& input, std::string_view outcome) {
  return fmt::format(
      "a sample of input '{}' lay far outside the calibrated range, {}. Scale it as the calib samples were", input,
      outcome);
}

Batch on_host(Batch batch) {
  for (Given& given : batch.inputs) {
    for (Tensor& tensor : given.tensors) tensor = batch.gpu.moved_to(Memory::host, tensor);
  }
  return batch;
}

/// The node at which the host takes over, and each loop that a call has come to, with its plan or why it has none.
std::vector<LayerInfo> describe_host_step(const CompiledStage& compiled, int64_t calls) {
  const auto nestings = compiled.nestings.by_node();
  const std::string& first = compiled.stage.first_deferred;
  std::vector<LayerInfo> layers;
  for (const std::string& node : onnx::deferred_nodes(compiled.stage)) {
    const auto found = nestings.find(node);
    if (found == nestings.end()) {
      if (std::ranges::count(layers, "host", &LayerInfo::kernel) > 0) continue;
      layers.push_back(
          {{layers.empty() && !nestings.contains(first) ? first : node}, "data-dependent steps", "", "host"});
    } else if (const auto& [body, refusal] = found->second; !body) {
      layers.push_back({{node}, "no nested plan: " + refusal, "", "host"});
    } else {
      layers.push_back({{node}, "nested plan", "", "nested"});
      for (LayerInfo& layer : describe_layers(*body, calls)) {
        layer.operation = "nested " + layer.operation;
        layers.push_back(std::move(layer));
      }
    }
  }
  return layers;
}

/// A stage's needs, with those of its nested plans.
void add_bytes(const CompiledStage& compiled, int64_t samples_per_call, Report& report) {
  const PlanSummary plan = compiled.summary();
  report.weight_bytes += plan.weight_bytes;
  report.bytes_per_sample += ceil_div(plan.bytes_per_call, samples_per_call);
  for (const auto& [node, nesting] : compiled.nestings.by_node()) {
    if (nesting.body) add_bytes(*nesting.body, samples_per_call, report);
  }
}

}  // namespace

int threads_of(const Options& options) { return options.threads > 0 ? options.threads : available_threads(); }

std::vector<LayerInfo> describe_layers(const CompiledStage& compiled, int64_t calls) {
  std::vector<LayerInfo> layers = compiled.summary().layers;
  const std::vector<std::string> kernels = compiled.executable->kernel_names(calls);
  for (std::size_t i = 0; i < layers.size(); ++i) layers[i].kernel = kernels.at(i);
  std::ranges::move(describe_host_step(compiled, calls), std::back_inserter(layers));
  return layers;
}

EngineState::EngineState(Blueprint blueprint, const BatchRule& rule, std::shared_ptr<Backend> backend,
                         const Listener& listener)
    : blueprint_(std::move(blueprint)),
      rules_(blueprint_.model, blueprint_.options, rule),
      preprocess_(preprocess_from(blueprint_.options.preprocess)),
      backend_(std::move(backend)),
      gpu_(backend_->gpu_memory()),
      runner_({blueprint_.model,
               backend_,
               planner_for(blueprint_.precisions),
               rule.sizes_vary(),
               {},
               planner_for({}),
               counting_for(gpu_ != nullptr)}),
      threads_(threads_of(blueprint_.options)) {
  for (const auto& shapes : blueprint_.options.shapes) compile(rule.call_shapes(shapes), listener);
  if (!rule.sizes_vary()) {
    compile(rule.call_shapes({}), listener);
  } else if (blueprint_.options.shapes.empty() && rule.example) {
    try {
      compile(*rule.example, listener);  // Its plan and its packed weights spare the first run from making them.
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::out_of_memory) throw;  // The user's own sizes may be smaller.
    }
  }
  if (gpu_ && preprocess_) gpu_->prepare_to_resample(listener);
  malloc_trim(0);  // Compiling leaves freed copies of the weights in the heap, where they would count as memory in use.
}

void EngineState::compile(const CallShapes& shapes, const Listener& listener) const {
  if (std::ranges::any_of(rule().inputs, &InputRule::joins_plan_key)) return;
  const Signature signature = rule().signature(shapes);
  runner_.stages().first(signature, listener);
  if (!blueprint_.model.options().callables.empty()) return;  // The user's code is not for made-up samples.
  with_own_threads([&] {
    // The rows of the samples that stay in a loop are gathered by the kernel that gathers images.
    if (runner_.rehearse(signature, {gpu_.get()}, listener) && gpu_) gpu_->prepare_to_resample(listener);
  });
}

void EngineState::with_own_threads(const std::function<void()>& work) const { with_threads(threads_, work); }

Resampler EngineState::resampler() const {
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

Outputs EngineState::run(const Inputs& inputs, const Destination& destination, const Listener& listener) const {
  const GpuAccess gpu{gpu_.get(), destination.stream.value_or(nullptr)};
  const auto is_images = [](const auto& entry) { return std::holds_alternative<std::vector<Image>>(entry.second); };
  const bool has_images = std::ranges::any_of(inputs, is_images);
  const bool is_queued = destination.stream && !has_images;
  warn_of_late_failures(listener);
  Outputs outputs;
  with_own_threads([&] {
    const Batch batch = rules_.check(inputs, preprocess_, gpu, has_images ? resampler() : resample, listener);
    check_destination(destination, rule(), batch);
    check_ranges(blueprint_.precisions.calibration, rule(), batch);
    outputs = deliver(run(batch, listener, destination, is_queued), destination, gpu);
    // An output on the host has been waited for already.
    const bool pending = std::ranges::any_of(outputs, is_on_gpu, &Outputs::Entry::second);
    if (pending && !is_queued) gpu_->wait(gpu.stream);
  });
  if (!is_queued) warn_of_late_failures(listener);
  return outputs;
}

Outputs EngineState::run(const Batch& batch, const Listener& listener, const Destination& destination,
                         bool is_queued) const {
  blueprint_.model.files().check_unchanged();
  Calls calls = split(rule(), batch);
  const bool shares_calls = rule().samples_per_call() > 1;
  if ((destination.memory == Memory::gpu || !destination.buffers.empty()) && joins_in_place(rule(), batch, calls)) {
    Group& group = calls.groups.front();
    const auto stage = runner_.stages().first(group.signature, listener);
    if (!stage->stage.rest && !stage->stage.gives_counts) {
      group.outputs = outputs_in_place(destination, *stage, std::ssize(group.calls), batch.gpu);
      group.is_only_queued = is_queued && !shares_calls;
    }
  }
  Failures failures;
  const Results results = runner_.run(calls.groups, listener, {}, &failures);
  if (failures.has_outlier) check_ranges(blueprint_.precisions.calibration, rule(), on_host(batch));
  if (failures.overflowed.empty()) return join(rule(), batch, calls, results);
  listener.warning(overflow_warning(failures.overflowed, "so it was run again in FP32, which is slower"));
  if (!shares_calls) return join(rule(), batch, calls, results);

  // A whole call is run again, which would change the bits of the other samples in it. So each gets a call to itself.
  BatchRule apart = rule();
  apart.batching = Batching::copies;
  calls = split(apart, batch);
  return join(apart, batch, calls, runner_.run(calls.groups, listener));
}

void EngineState::warn_of_late_failures(const Listener& listener) const {
  if (!gpu_) return;
  static constexpr std::string_view outcome =
      "in an earlier run that was only queued on a stream, so its floats are NaN";
  const auto of_check = [](const Check& check) {
    return check.outlier ? outlier_warning(check.outlier->name, outcome)
                         : overflow_warning({check.layers.begin(), check.layers.end()}, outcome);
  };
  const auto of_index = [](const IndexError& error) {
    return fmt::format("{} {}; {}", error.message(), outcome, error.hint());
  };
  for (const LateFailure& failure : runner_.stages().take_late_failures())
    listener.warning(std::visit(Overloaded{of_check, of_index}, failure));
}

Report EngineState::report() const {
  const Options& options = blueprint_.options;
  Report report{backend_->device_name(),  options.precision, options.preprocess, inputs(), outputs(),
                describe_batching(rule())};
  const int64_t samples = options.tune_batch.empty() ? 1 : std::ranges::max(options.tune_batch);
  for (const auto& stage : runner_.stages().oldest()) {
    for (LayerInfo& layer : describe_layers(*stage, ceil_div(samples, rule().samples_per_call()))) {
      layer.multiply_adds /= rule().samples_per_call();
      report.layers.push_back(std::move(layer));
    }
    add_bytes(*stage, rule().samples_per_call(), report);
    if (stage->traced && report.sizes.empty()) report.sizes = stage->traced->sizes;
  }
  report.calibration = blueprint_.calibration;
  report.plans_compiled = runner_.stages().plans_compiled();
  return report;
}

}  // namespace anybatch::engine
