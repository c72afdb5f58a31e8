#pragma once

#include <filesystem>

#include "batching/batch_rule.hpp"
#include "run/precision_plan.hpp"

// A precision plan in TensorRT's calibration cache. The entries are described in docs/int8.md.
namespace anybatch::engine {

/// All of the precision plan that `write_cache` was given, or just the scales of another's cache. Refuses another
/// model's.
PrecisionPlan read_cache(const std::filesystem::path& path, const onnx::Model& model, const BatchRule& rule,
                         const Listener& listener);
void write_cache(const std::filesystem::path& path, const PrecisionPlan& precisions, CalibMethod method);

}  // namespace anybatch::engine
