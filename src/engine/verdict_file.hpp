#pragma once

#include <nlohmann/json_fwd.hpp>

#include "batching/batch_rule.hpp"

// Reading and writing the batching verdict in an engine file's manifest. JSON null means that there is none.
namespace anybatch::engine {

nlohmann::json print_verdict(const std::optional<Verdict>& verdict);
/// Refuses one that does not fit the model's inputs and outputs.
std::optional<Verdict> parse_verdict(const nlohmann::json& json, const onnx::Model& model);

}  // namespace anybatch::engine
