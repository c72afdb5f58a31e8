#pragma once

#include <map>
#include <string>
#include <vector>

#include "anybatch/engine.hpp"
#include "cli/trtexec/flags.hpp"
#include "onnx/model.hpp"

// The flags of trtexec that name a model's inputs.
namespace anybatch::cli {

/// The `shapes` option that the optimization profile and --shapes stand for.
std::vector<std::map<std::string, Shape>> shapes_to_compile(const TrtexecFlags& flags, const onnx::Model& model);

/// In the shapes of --shapes, else those that the engine was built for, else those that the model declares. The values
/// come from --loadInputs, or are made up.
std::map<std::string, Tensor> make_inputs(const TrtexecFlags& flags, const Engine& engine, const Listener& listener);

}  // namespace anybatch::cli
