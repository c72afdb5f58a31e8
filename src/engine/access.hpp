#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "anybatch/engine.hpp"
#include "batching/requests/reply.hpp"
#include "data/images/preprocess.hpp"
#include "data/images/resize.hpp"
#include "onnx/model.hpp"
#include "plan/gpu_memory.hpp"

// All that the command, the Python module and detect/ may know of an engine beyond its public API.
namespace anybatch::engine {

const onnx::Model& model_of(const Engine& engine);
/// As they were settled by the build or the load, without `calib`.
const Options& options_of(const Engine& engine);
const std::optional<Preprocess>& preprocess_of(const Engine& engine);
/// For the images of one batch or stream of batches.
Resampler resampler_of(const Engine& engine);
/// Null unless the engine is on a GPU.
std::shared_ptr<GpuMemory> gpu_memory_of(const Engine& engine);
/// The same model on the same device, with every layer in FP32.
Engine in_fp32(const Engine& engine, const Listener& listener);

/// As `Engine::submit`, for a caller that may cancel, or wants the times.
void submit(const Engine& engine, const Inputs& inputs, const Caller& caller);
/// Runs `work` with the threads that the engine may use.
void with_threads_of(const Engine& engine, const std::function<void()>& work);
/// Scales made-up inputs so that an INT8 engine does not refuse them.
void shrink_into_range(std::map<std::string, Tensor>& inputs, const Engine& engine);

}  // namespace anybatch::engine
