#include "anybatch/report.hpp"

#include <nlohmann/json.hpp>

namespace anybatch {
namespace {

using Json = nlohmann::ordered_json;

Json json_of(const TensorInfo& tensor) {
  const BatchAxis axis = tensor.batch_axis;
  return {{"name", tensor.name},
          {"dtype", name_of(tensor.dtype)},
          {"shape", tensor.shape},
          {"dim_names", tensor.dim_names},
          {"batch_axis", axis.kind == BatchAxis::Kind::declared ? Json(axis.axis) : Json(to_string(axis))},
          {"ragged", tensor.ragged}};
}

Json json_of(const LayerInfo& layer) {
  return {{"nodes", layer.nodes},
          {"operation", layer.operation},
          {"precision", layer.precision},
          {"kernel", layer.kernel},
          {"multiply_adds", layer.multiply_adds}};
}

Json json_of(const Similarity& similarity) {
  return {{"tensor", similarity.tensor},   {"mean", similarity.mean},   {"lowest", similarity.lowest},
          {"measure", similarity.measure}, {"value", similarity.value}, {"required", similarity.required}};
}

template <class T>
Json json_of(const std::vector<T>& items) {
  Json list = Json::array();
  for (const T& item : items) list.push_back(json_of(item));
  return list;
}

Json json_of(const CalibrationInfo& info) {
  return {{"samples", info.samples},
          {"method", info.method},
          {"min_similarity", info.min_similarity},
          {"similarity", json_of(info.similarity)},
          {"raised_layers", info.raised_layers}};
}

}  // namespace

std::string to_json(const Report& report) {
  const Json json = {{"device", report.device},
                     {"precision", to_string(report.precision)},
                     {"preprocess", report.preprocess},
                     {"inputs", json_of(report.inputs)},
                     {"outputs", json_of(report.outputs)},
                     {"batching", report.batching},
                     {"sizes", report.sizes},
                     {"plans_compiled", report.plans_compiled},
                     {"layers", json_of(report.layers)},
                     {"weight_bytes", report.weight_bytes},
                     {"bytes_per_sample", report.bytes_per_sample},
                     {"calibration", report.calibration ? json_of(*report.calibration) : Json()}};
  return json.dump(2, ' ', false, Json::error_handler_t::replace);
}

}  // namespace anybatch
