#pragma once

#include "batching/batch_rule.hpp"

namespace anybatch::engine {

/// The input whose batch axis gives the model's own batch, by its number. None if no input has such an axis.
std::optional<std::size_t> leading_input(const onnx::Model& model, const std::vector<InputRule>& declared);

/// Gives each other input the axis that meets the batch of `leader`, or shares it among all samples if none does.
BatchRule find_input_axes(const onnx::Model& model, const Options& options, std::vector<InputRule> declared,
                          std::size_t leader);

}  // namespace anybatch::engine
