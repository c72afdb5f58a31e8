#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "anybatch/tensor.hpp"

namespace anybatch {

using Attribute = std::variant<std::int64_t, float, std::string, Tensor, std::vector<std::int64_t>, std::vector<float>,
                               std::vector<std::string>>;

/// Gives a node's outputs for one sample. It may be called from many threads at once, and must not change its inputs.
/// An input that the node leaves out is empty.
using OperatorCallable = std::function<std::vector<Tensor>(const std::vector<std::optional<Tensor>>& inputs,
                                                           const std::map<std::string, Attribute>& attributes)>;

/// Operators that a model uses and anybatch lacks. A definition also replaces a built-in operator of its name.
struct OperatorDefinitions {
  /// Each holds an ONNX function, or a model that has functions. They are inlined, and saved in the engine.
  std::vector<std::filesystem::path> files;
  /// The bytes of more such files.
  std::vector<std::string> functions;
  /// By "Type" or "domain:Type". They run on the host, and must be given again to load the engine.
  std::map<std::string, OperatorCallable> callables;
};

}  // namespace anybatch
