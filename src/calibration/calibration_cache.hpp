#pragma once

#include <filesystem>

#include "batching/batch_rule.hpp"
#include "run/precision_plan.hpp"

// A precision plan in TensorRT's calibration cache. The entries are described in docs/int8.md.
namespace anybatch::engine {

/// Reads the whole precision plan from a cache that `write_cache` wrote, or only the scales from TensorRT's. Throws if
/// the cache belongs to another model.
PrecisionPlan read_cache(const std::filesystem::path& path, const onnx::Model& model, const BatchRule& rule,
                         const Listener& listener);
void write_cache(const std::filesystem::path& path, const PrecisionPlan& precisions, CalibMethod method);

}  // namespace anybatch::engine
