#include "engine/access.hpp"

#include "calibration/calibrated_inputs.hpp"
#include "engine/engine_state.hpp"

namespace anybatch::engine {

const onnx::Model& model_of(const Engine& engine) { return EngineState::of(engine).blueprint().model; }

const Options& options_of(const Engine& engine) { return EngineState::of(engine).blueprint().options; }

const std::optional<Preprocess>& preprocess_of(const Engine& engine) { return EngineState::of(engine).preprocess(); }

Resampler resampler_of(const Engine& engine) { return EngineState::of(engine).resampler(); }

std::shared_ptr<GpuMemory> gpu_memory_of(const Engine& engine) {
  return EngineState::of(engine).backend().gpu_memory();
}

void submit(const Engine& engine, const Inputs& inputs, const Caller& caller) {
  EngineState::of(engine).submit(inputs, caller);
}

Engine in_fp32(const Engine& engine, const Listener& listener) { return EngineState::of(engine).in_fp32(listener); }

void with_threads_of(const Engine& engine, const std::function<void()>& work) {
  EngineState::of(engine).with_own_threads(work);
}

void shrink_into_range(std::map<std::string, Tensor>& inputs, const Engine& engine) {
  shrink_into_range(inputs, EngineState::of(engine).blueprint().precisions.calibration);
}

}  // namespace anybatch::engine
