#pragma once

#include "onnx/model.hpp"

namespace anybatch::onnx {

using Metadata = std::map<std::string, std::string>;

/// The model's `metadata_props`. They change nothing that it computes, so they are decoded only when asked for.
Metadata metadata_of(const Model& model);

}  // namespace anybatch::onnx
