#pragma once

#include <string>
#include <vector>

#include "calibration/statistics/fidelity.hpp"
#include "onnx/model.hpp"

namespace anybatch::engine {

/// Picks the accuracy measure for the tensor `name`, from the nodes around it, its name, and `references`: at least one
/// of its FP32 samples, each in the shape that the model gives it.
quant::Fidelity fidelity_for(const onnx::Model& model, const std::string& name, std::vector<Tensor> references);

}  // namespace anybatch::engine
