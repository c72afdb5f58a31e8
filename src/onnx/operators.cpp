#include "onnx/operators.hpp"

#include "base/error.hpp"

namespace anybatch::onnx {

bool Operator::takes(std::string_view attribute) const {
  return fmt::format(" {} ", attributes).find(fmt::format(" {} ", attribute)) != std::string::npos;
}

const std::vector<Family>& families() {
  static const std::vector<Family> all{
      {"Elementwise", elementwise_operators()},
      {"Shapes and constants", shape_operators()},
      {"Indexing and selecting", indexing_operators()},
      {"Reductions", reduction_operators()},
      {"Matrices", matrix_operators()},
      {"Convolutions", convolution_operators()},
      {"Pooling", pooling_operators()},
      {"Normalization and losses", normalization_operators()},
      {"Resizing", resize_operators()},
      {"Sampling", sampling_operators()},
      {"Detection", detection_operators()},
      {"Quantized", quantized_operators()},
      {"Quantized in blocks", block_quantized_operators()},
      {"Packed codes", packing_operators()},
      {"Attention", attention_operators()},
      {"ONNX Runtime's attention", fused_attention_operators()},
      {"ONNX Runtime's fused layers", fused_layer_operators()},
      {"Plugins of TensorRT and mmdeploy", plugin_operators()},
      {"Recurrent", recurrent_operators()},
      {"Signals", signal_operators()},
      {"Random", random_operators()},
      {"Control flow and sequences", control_operators()},
      {"Early and withdrawn", legacy_operators()},
  };
  return all;
}

const Operator* find_operator(std::string_view domain, std::string_view type, int opset) {
  static const auto by_name = [] {
    std::map<std::pair<std::string_view, int>, const Operator*> table;
    for (const Family& family : families()) {
      for (const Operator& op : family.operators) table[{op.name, op.last_opset}] = &op;
    }
    return table;
  }();
  const auto find = [&](std::string_view name) -> const Operator* {
    const auto found = by_name.lower_bound({name, std::min(opset, latest_opset)});
    return found != by_name.end() && found->first.first == name ? found->second : nullptr;
  };
  if (const Operator* op = find(fmt::format("{}:{}", domain, type))) return op;
  const Operator* op = find(type);
  return op != nullptr && (domain.empty() || op->is(Trait::any_domain)) ? op : nullptr;
}

}  // namespace anybatch::onnx
