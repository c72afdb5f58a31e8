#pragma once

#include <string>
#include <vector>

#include "calibration/statistics/fidelity.hpp"
#include "onnx/model.hpp"

namespace anybatch::engine {

/// A fresh measure for the model's tensor `name`, chosen by the nodes around it, by its name, and by `references`:
/// some of its samples in FP32, at least one, each in the shape that the model gives it.
quant::Fidelity fidelity_for(const onnx::Model& model, const std::string& name, std::vector<Tensor> references);

}  // namespace anybatch::engine
