#pragma once

#include "batching/batch_rule.hpp"
#include "run/precision_plan.hpp"

namespace anybatch::engine {

struct Calibrated {
  PrecisionPlan precisions;
  std::optional<CalibrationInfo> info;
  /// Of a sample in `calib`, where the model leaves sizes free and `shapes` gives none: those are worth compiling
  /// ahead.
  std::optional<std::map<std::string, Shape>> sample_shapes;
};

/// Settles the precision of each layer, from `options` and from what `calib` holds or shows. Refuses options that would
/// give a poor engine unnoticed.
Calibrated calibrate(const onnx::Model& model, const Options& options, const BatchRule& rule, const Samples& calib,
                     const Listener& listener);

}  // namespace anybatch::engine
