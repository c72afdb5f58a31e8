#pragma once

#include "batching/batch_rule.hpp"

namespace anybatch::engine {

/// The index of the input that defines the model's batch. None if no input has a batch axis.
std::optional<std::size_t> leading_input(const onnx::Model& model, const std::vector<InputRule>& declared);

/// Gives each other input the axis that lines up with the batch of `leader`. One that has none is shared by all
/// samples.
BatchRule find_input_axes(const onnx::Model& model, const Options& options, std::vector<InputRule> declared,
                          std::size_t leader);

}  // namespace anybatch::engine
