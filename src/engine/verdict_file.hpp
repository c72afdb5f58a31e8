#pragma once

#include <nlohmann/json_fwd.hpp>

#include "batching/batch_rule.hpp"

// A verdict in an engine file's manifest, where null stands for none.
namespace anybatch::engine {

nlohmann::json print_verdict(const std::optional<Verdict>& verdict);
/// Refuses one that does not fit the model's inputs and outputs.
std::optional<Verdict> parse_verdict(const nlohmann::json& json, const onnx::Model& model);

}  // namespace anybatch::engine
