#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "base/hash.hpp"
#include "batching/batch_rule.hpp"
#include "onnx/model.hpp"
#include "run/precision_plan.hpp"

// The format is described in docs/engine-format.md.
namespace anybatch::engine {

/// The durable part of an engine: enough to compile it again, for any device and in any later release.
struct Blueprint {
  onnx::Model model;
  Options options;                 ///< Without `calib`, and without `operators`, which the model has.
  std::optional<Verdict> verdict;  ///< None in a file from before the present batch rule.
  PrecisionPlan precisions;
  std::optional<CalibrationInfo> calibration;
};

/// The part that can be regenerated: compiled kernels, with the release and the device that they were made for.
struct SavedKernels {
  std::string release;
  std::string device;
  KernelCache kernels;
};

struct EngineFile {
  Blueprint blueprint;
  SavedKernels saved;
};

bool is_engine_file(std::string_view bytes);
void print_engine_file(const Blueprint& blueprint, const SavedKernels& saved, const ByteSink& sink);
/// The model's weights stay in `bytes`. Its callables, and perhaps another seed, come from the `given` options.
EngineFile parse_engine_file(const onnx::Bytes& bytes, const Options& given = {});

/// Reads the files of `operators`.
onnx::LinkOptions link_options(const Options& options);

}  // namespace anybatch::engine
