#include "engine/verdict_file.hpp"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "base/error.hpp"
#include "onnx/limits.hpp"

namespace anybatch::engine {
namespace {

using Json = nlohmann::json;

constexpr std::array<std::string_view, 6> batching_names = {"alone",  "one_only", "groups",
                                                            "copies", "whole",    "single_call"};

void require(bool holds) {
  if (holds) return;
  throw Error(ErrorKind::bad_file, "the engine file is damaged: its way of batching does not fit its model",
              "copy it again, or build it again from the ONNX model");
}

int axis_from(const Json& json, int64_t rank) {
  const auto axis = json.get<int64_t>();
  require(axis >= 0 && axis < rank);
  return static_cast<int>(axis);
}

BatchAxis input_axis_from(const Json& json, const onnx::Declaration& input) {
  if (json == "new") return {BatchAxis::Kind::stacked};
  if (json == "none") return {BatchAxis::Kind::none};
  return {BatchAxis::Kind::declared, axis_from(json, input.dims ? std::ssize(*input.dims) : onnx::max_rank)};
}

}  // namespace

Json print_verdict(const std::optional<Verdict>& verdict) {
  if (!verdict) return nullptr;
  Json inputs = Json::array();
  for (const BatchAxis& axis : verdict->inputs) {
    inputs.push_back(axis.kind == BatchAxis::Kind::declared ? Json(axis.axis) : Json(to_string(axis)));
  }
  return {{"batching", batching_names.at(static_cast<int>(verdict->batching))},
          {"inputs", inputs},
          {"outputs", verdict->outputs},
          {"pending", verdict->pending}};
}

std::optional<Verdict> parse_verdict(const Json& json, const onnx::Model& model) {
  if (json.is_null()) return std::nullopt;
  const auto* name = std::ranges::find(batching_names, json.at("batching").get<std::string>());
  require(name != batching_names.end() && json.at("inputs").size() == model.inputs().size());
  Verdict verdict{.batching = static_cast<Batching>(name - batching_names.begin()),
                  .pending = json.at("pending").get<bool>()};
  for (const onnx::Declaration& input : model.inputs()) {
    verdict.inputs.push_back(input_axis_from(json.at("inputs").at(verdict.inputs.size()), input));
  }
  for (const auto& [output, axis] : json.at("outputs").items()) {
    verdict.outputs[output] = axis_from(axis, onnx::max_rank);
  }
  return verdict;
}

}  // namespace anybatch::engine
