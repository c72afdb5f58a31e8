#pragma once

#include "onnx/stages.hpp"

namespace anybatch::onnx {

/// Whether a size follows the free sizes of the model's inputs.
enum class Follows : std::uint8_t { no, perhaps, yes };

/// For each axis of each output, derived node by node from a lowering for `inputs`. `free_axes` has the same for the
/// inputs. An output that lowering does not reach has no axes.
std::vector<std::vector<Follows>> follow_free_sizes(const Model& model, std::span<const StageInput> inputs,
                                                    std::span<const std::vector<Follows>> free_axes);

}  // namespace anybatch::onnx
