#pragma once

#include <functional>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "anybatch/options.hpp"
#include "onnx/model.hpp"

// What choosing precisions needs to know of a model's ONNX nodes.
namespace anybatch::engine {

/// Whether the model brings its own scales.
bool is_quantized(const onnx::Model& model);

/// The `layer_precision` option by node. Throws for a pattern that matches no convolution or matrix product.
std::map<std::string, Precision> pinned_layers(const onnx::Model& model, const Options& options);

/// The tensors whose values reach a convolution or matrix product that is `wanted`.
std::set<std::string> tensors_feeding(const onnx::Model& model, const std::function<bool(const std::string&)>& wanted);

/// Where accuracy can be measured. Past a choice such as TopK, NMS or ArgMax, the smallest error may change everything.
struct Checkpoints {
  /// The outputs that come before any choice, and what the first choices are made from. Where one of these joins
  /// several tensors, those too: the cosine of boxes and scores together would tell only of the boxes.
  std::vector<std::string> tensors;
  /// Each tensor that joins others, with one of those. A part's own parts come later.
  std::vector<std::pair<std::string, std::string>> parts;
  /// The convolutions and matrix products that none of them depends on.
  std::vector<std::string> unchecked_layers;
};
Checkpoints checkpoints_of(const onnx::Model& model);

}  // namespace anybatch::engine
