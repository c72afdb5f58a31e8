#include "anybatch/engine.hpp"

#include <algorithm>

#include "base/error.hpp"
#include "base/system/files.hpp"
#include "base/system/threads.hpp"
#include "batching/feed.hpp"
#include "batching/image_list.hpp"
#include "batching/judge/judge.hpp"
#include "calibration/calibrate.hpp"
#include "calibration/calibrated_inputs.hpp"
#include "engine/engine_state.hpp"
#include "engine/output_files.hpp"
#include "engine/ultralytics.hpp"
#include "plan/target.hpp"
#include "run/device.hpp"

namespace anybatch {
namespace engine {
namespace {

constexpr std::string_view release = ANYBATCH_VERSION;

void check_numbers(const Options& options) {
  const auto require = [](bool holds, std::string_view what) {
    if (!holds) throw Error(ErrorKind::bad_option, std::string(what));
  };
  require(options.threads >= 0, "threads cannot be negative");
  require(options.max_memory >= 0, "max_memory cannot be negative");
  require(options.max_delay >= 0 && options.max_delay <= 3600, "max_delay must lie between 0 and 3600 seconds");
  require(options.max_queue > 0, "max_queue must be at least 1");
  require(options.min_similarity >= 0 && options.min_similarity <= 1, "min_similarity must lie between 0 and 1");
  require(std::ranges::all_of(options.tune_batch, [](int64_t n) { return n > 0 && n <= 1 << 20; }),
          "tune_batch must lie between 1 and 1048576");
}

/// `preprocess` with its presets expanded, so that a later release reads images as this one does.
std::string settled_preprocess(const onnx::Model& model, const Options& options) {
  const std::optional<Preprocess> preprocess = preprocess_for(model, options.preprocess);
  return preprocess ? to_string(*preprocess) : "";
}

BackendSettings settings_for(const Options& options, const BatchRule& rule) {
  BackendSettings settings{threads_of(options), options.max_memory};
  for (const int64_t samples : options.tune_batch) {
    const int64_t calls = rule.batching == Batching::single_call ? 1 : ceil_div(samples, rule.samples_per_call());
    if (std::ranges::count(settings.tune_batches, calls) == 0) settings.tune_batches.push_back(calls);
  }
  return settings;
}

/// These precisions give their numbers on every device, so that accuracy can be measured anywhere.
void warn_if_imitated(const PrecisionPlan& precisions, const Backend& backend, const Listener& listener) {
  if (precisions.uses(Precision::fp8) && !backend.target().multiplies_fp8) {
    listener.warning(fmt::format(
        "fp8 is imitated on {}, which shows its accuracy but will not be faster than fp16; for speed use int8",
        backend.device_name()));
  }
  if (precisions.uses(Precision::bf16) && !backend.target().multiplies_bf16) {
    listener.warning(fmt::format("bf16 is imitated on {}, which shows its accuracy but will not be faster than {}",
                                 backend.device_name(), backend.gpu_memory() ? "fp32; for speed use fp16" : "fp32"));
  }
}

std::shared_ptr<const EngineState> build(const onnx::Model& model, const Options& options, const Listener& listener) {
  check_numbers(options);
  check_outputs({}, options);
  Blueprint blueprint{model, options};
  blueprint.options.calib = {};
  blueprint.options.preprocess = settled_preprocess(model, options);
  blueprint.options.operators = {};
  std::shared_ptr<const EngineState> state;
  with_threads(threads_of(options), [&] {
    blueprint.verdict = judge(model, options, listener);
    const BatchRule rule = read_batch_rule(model, options, *blueprint.verdict);
    std::shared_ptr<Backend> backend = open_device(options.device, settings_for(options, rule), listener);
    if (!backend->gpu_memory()) blueprint.options.device = "cpu";  // So that calibration does not choose again.
    Calibrated calibrated = calibrate(model, blueprint.options, rule, options.calib, listener);
    blueprint.precisions = std::move(calibrated.precisions);
    blueprint.calibration = std::move(calibrated.info);
    if (calibrated.sample_shapes) blueprint.options.shapes.push_back(*calibrated.sample_shapes);
    warn_if_imitated(blueprint.precisions, *backend, listener);
    state = std::make_shared<EngineState>(std::move(blueprint), rule, std::move(backend), listener);
  });
  return state;
}

/// The options of a saved engine, with those that only affect how it runs replaced where `given` sets them.
Options options_for_loading(const onnx::Model& model, Options saved, const Options& given) {
  const Options unset;
  const auto keep = [&](std::string_view name, auto member) {
    if (given.*member == unset.*member || given.*member == saved.*member) return;
    throw Error(ErrorKind::bad_option, fmt::format("{} is settled when an engine is built", name),
                "leave it out, or build the engine again from the ONNX model");
  };
  keep("precision", &Options::precision);
  keep("batch_axis", &Options::batch_axis);
  keep("outputs", &Options::outputs);
  keep("calib_method", &Options::calib_method);
  keep("min_similarity", &Options::min_similarity);
  keep("layer_precision", &Options::layer_precision);
  keep("save_calib_cache", &Options::save_calib_cache);
  if (!std::holds_alternative<std::monostate>(given.calib)) {
    throw Error(ErrorKind::bad_option, "an engine keeps the calibration that it was built with",
                "leave calib out, or build the engine again from the ONNX model");
  }
  saved.device = given.device;
  saved.max_delay = given.max_delay;
  saved.max_queue = given.max_queue;
  if (!given.preprocess.empty() || saved.preprocess.empty()) saved.preprocess = settled_preprocess(model, given);
  if (given.tune_batch != unset.tune_batch) saved.tune_batch = given.tune_batch;
  if (given.max_memory != unset.max_memory) saved.max_memory = given.max_memory;
  if (given.threads != unset.threads) saved.threads = given.threads;
  saved.shapes.insert(saved.shapes.end(), given.shapes.begin(), given.shapes.end());
  check_numbers(saved);
  return saved;
}

std::shared_ptr<const EngineState> load(EngineFile file, const Options& given, const Listener& listener) {
  Blueprint& blueprint = file.blueprint;
  SavedKernels& saved = file.saved;
  blueprint.options = options_for_loading(blueprint.model, std::move(blueprint.options), given);
  const Options& options = blueprint.options;
  check_preprocess(blueprint.precisions.calibration, options.preprocess);
  if (saved.release != release) saved.kernels.clear();
  std::shared_ptr<const EngineState> state;
  with_threads(threads_of(options), [&] {
    if (!blueprint.verdict) blueprint.verdict = judge(blueprint.model, options, listener);
    const BatchRule rule = read_batch_rule(blueprint.model, options, *blueprint.verdict);
    BackendSettings settings = settings_for(options, rule);
    settings.cache = std::move(saved.kernels);
    settings.runs_cached_code = !given.ignore_cached_kernels;
    std::shared_ptr<Backend> backend = open_device(options.device, settings, listener);
    const std::string device = backend->device_kind();
    if (saved.device != device || (saved.release != release && device != "cpu")) {
      listener.warning(fmt::format("the engine was saved by anybatch {} for {}, so it is recompiled for {}",
                                   saved.release, saved.device, device));
    }
    warn_if_imitated(blueprint.precisions, *backend, listener);
    state = std::make_shared<EngineState>(std::move(blueprint), rule, std::move(backend), listener);
  });
  return state;
}

onnx::Bytes copy_of(std::span<const std::byte> bytes) {
  return onnx::Bytes::owning({reinterpret_cast<const char*>(bytes.data()), bytes.size()});
}

void print(const EngineState& state, const ByteSink& sink) {
  const Backend& backend = state.backend();
  print_engine_file(state.blueprint(), {std::string(release), backend.device_kind(), backend.cache()}, sink);
}

void refuse_engine_as_model(std::string_view start) {
  if (!is_engine_file(start)) return;
  throw Error(ErrorKind::bad_model, "this is an anybatch engine, not an ONNX model", "load it instead of building it");
}

}  // namespace

Engine EngineState::in_fp32(const Listener& listener) const {
  Blueprint blueprint{blueprint_.model, blueprint_.options, blueprint_.verdict};
  blueprint.options.precision = Precision::fp32;
  blueprint.options.layer_precision.clear();
  const Options options = blueprint.options;
  std::shared_ptr<const EngineState> state;
  with_own_threads([&] {
    std::shared_ptr<Backend> backend = open_device(options.device, settings_for(options, rule()), {});
    state = std::make_shared<EngineState>(std::move(blueprint), rule(), std::move(backend), listener);
  });
  return Engine(state);
}

}  // namespace engine

Engine Engine::build(const std::filesystem::path& model, const Options& options, const Listener& listener) {
  engine::refuse_engine_as_model(read_start(model));
  return Engine(engine::within_memory(
      [&] { return engine::build(onnx::Model::read(model, engine::link_options(options)), options, listener); }));
}

Engine Engine::build(std::span<const std::byte> model, const Options& options, const Listener& listener) {
  engine::refuse_engine_as_model({reinterpret_cast<const char*>(model.data()), model.size()});
  return Engine(engine::within_memory([&] {
    return engine::build(onnx::Model::parse({engine::copy_of(model)}, engine::link_options(options)), options,
                         listener);
  }));
}

Engine Engine::load(const std::filesystem::path& file, const Options& options, const Listener& listener) {
  if (!engine::is_engine_file(read_start(file))) return build(file, options, listener);
  const auto parse = [&] {
    try {
      return engine::parse_engine_file(onnx::Bytes::of_file(file), options);
    } catch (const Error& error) {
      throw error.within(fmt::format("'{}'", file.string()));
    }
  };
  return Engine(engine::within_memory([&] { return engine::load(parse(), options, listener); }));
}

Engine Engine::load(std::span<const std::byte> file, const Options& options, const Listener& listener) {
  if (!engine::is_engine_file({reinterpret_cast<const char*>(file.data()), file.size()})) {
    return build(file, options, listener);
  }
  return Engine(engine::within_memory(
      [&] { return engine::load(engine::parse_engine_file(engine::copy_of(file), options), options, listener); }));
}

void Engine::save(const std::filesystem::path& file) const {
  engine::check_outputs({{file, engine::OutputKind::engine}});
  write_in_pieces(file, [&](const ByteSink& sink) { engine::print(*state_, sink); });
}

std::string Engine::serialize() const {
  std::string bytes;
  engine::print(*state_, [&](std::string_view piece) { bytes += piece; });
  return bytes;
}

Outputs Engine::run(const Inputs& inputs, const Listener& listener) const { return run_into(inputs, {}, listener); }

Outputs Engine::run_into(const Inputs& inputs, const Destination& destination, const Listener& listener) const {
  return engine::within_memory([&] {
    const bool to_host = destination.buffers.empty() && destination.memory == Memory::host && !destination.stream;
    const auto parts = to_host ? engine::parts_of(inputs, this->inputs(), state_->preprocess()) : std::vector<Inputs>();
    return parts.empty() ? state_->run(inputs, destination, listener) : engine::run_parts(*this, parts, listener);
  });
}

std::future<Outputs> Engine::submit(const Inputs& inputs, const Listener& listener) const {
  const auto promise = std::make_shared<std::promise<Outputs>>();
  std::future<Outputs> future = promise->get_future();
  const auto answer = [promise](engine::Reply reply) {
    reply.error ? promise->set_exception(reply.error) : promise->set_value(std::move(reply.outputs));
  };
  state_->submit(inputs, {answer, listener});
  return future;
}

std::future<Outputs> Engine::submit(const TensorView& batch, const Listener& listener) const {
  return submit({{"", batch}}, listener);
}

const std::vector<TensorInfo>& Engine::inputs() const { return state_->inputs(); }

const std::vector<TensorInfo>& Engine::outputs() const { return state_->outputs(); }

std::map<std::string, std::string> Engine::metadata() const { return onnx::metadata_of(state_->blueprint().model); }

Report Engine::report() const { return state_->report(); }

}  // namespace anybatch
