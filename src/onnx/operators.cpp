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
      {"Packed codes", packing_operators()},
      {"Attention", attention_operators()},
      {"Recurrent", recurrent_operators()},
      {"Signals", signal_operators()},
      {"Control flow and sequences", control_operators()},
  };
  return all;
}

const Operator* find_operator(std::string_view domain, std::string_view type) {
  static const auto by_name = [] {
    std::unordered_map<std::string_view, const Operator*> table;
    for (const Family& family : families()) {
      for (const Operator& op : family.operators) table[op.name] = &op;
    }
    return table;
  }();
  if (const auto found = by_name.find(fmt::format("{}:{}", domain, type)); found != by_name.end()) return found->second;
  const auto found = by_name.find(type);
  const bool fits = found != by_name.end() && (domain.empty() || found->second->is(Trait::any_domain));
  return fits ? found->second : nullptr;
}

}  // namespace anybatch::onnx
