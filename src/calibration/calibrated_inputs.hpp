#pragma once

#include <map>
#include <string>

#include "batching/batch.hpp"
#include "run/precision_plan.hpp"

// INT8 clips what lies outside its ranges, so an engine refuses inputs unlike those that it was calibrated on.
namespace anybatch::engine {

/// The limits of an input whose calibration reached this magnitude.
Limits limits_for(float largest);

/// Sets `input_limits` for exactly the float inputs that feed an INT8 layer and have a known range. A calibration that
/// names no preprocess takes the engine's.
void settle_inputs(PrecisionPlan& precisions, const onnx::Model& model, const std::string& preprocess);

/// Throws if `preprocess` gives a pixel other values than the calibration's did.
void check_preprocess(const Calibration& calibration, const std::string& preprocess);

/// Throws for the first sample on the host in which over 1% of an input's values are finite and beyond its limits. Of a
/// large sample it reads only 2,048 values, at places that depend on the sample's size alone.
void check_ranges(const Calibration& calibration, const BatchRule& rule, const Batch& batch);
Error out_of_range(const InputRule& input, int64_t sample, const Limits& limits);

/// Scales made-up inputs so that they are not refused.
void shrink_into_range(std::map<std::string, Tensor>& inputs, const Calibration& calibration);

}  // namespace anybatch::engine
