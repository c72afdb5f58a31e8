#pragma once

#include <chrono>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "anybatch/options.hpp"

namespace anybatch::server {

/// What a config.pbtxt says of an input or output. Its shapes have the batch axis, and -1 for a free size.
struct TensorSettings {
  std::optional<Shape> shape;    ///< As clients see it.
  std::optional<Shape> reshape;  ///< As the model has it, if that differs.
  std::string format = "FORMAT_NONE";
  std::vector<std::string> labels;
};

/// How to serve one version of a model. All but the first four come from a config.pbtxt.
struct ModelSettings {
  std::string name;
  std::int64_t version = 1;
  std::filesystem::path file;
  Options options;
  /// It says whether clients give a batch axis first. It limits nothing.
  std::optional<std::int64_t> max_batch_size;
  std::map<std::string, TensorSettings> inputs;
  std::map<std::string, TensorSettings> outputs;  ///< If there are any, no others are served.
  std::map<std::string, std::string> parameters;
  std::chrono::microseconds timeout{};
};

}  // namespace anybatch::server
