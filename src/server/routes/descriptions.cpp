#include "server/routes/descriptions.hpp"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <numeric>

#include "engine/access.hpp"

namespace anybatch::server {
namespace {

using Json = nlohmann::json;

constexpr std::string_view platform = "anybatch_onnx";
/// Clients refuse to send a larger batch than the configuration has, although the engine takes any.
constexpr int64_t usual_max_batch_size = 65536;

std::string text_of(const Json& json) { return json.dump(-1, ' ', false, Json::error_handler_t::replace); }

std::string version_of(const Model& model) { return std::to_string(model.settings().version); }

Json tensor_metadata(const std::vector<TensorFace>& faces) {
  Json list = Json::array();
  for (const TensorFace& face : faces) {
    list.push_back({{"name", face.name}, {"datatype", datatype_name(face.dtype)}, {"shape", face.shape}});
  }
  return list;
}

int64_t max_batch_size(const Model& model) {
  const auto leads_with_batch = [](const TensorFace& face) { return face.batch_axis == 0; };
  const bool is_batched =
      std::ranges::all_of(model.inputs(), leads_with_batch) && std::ranges::all_of(model.outputs(), leads_with_batch);
  return model.settings().max_batch_size.value_or(is_batched ? usual_max_batch_size : 0);
}

Json tensor_configs(const std::vector<TensorFace>& faces, bool is_batched, bool are_inputs) {
  Json list = Json::array();
  for (const TensorFace& face : faces) {
    list.push_back(
        {{"name", face.name},
         {"data_type", fmt::format("TYPE_{}", datatype_name(face.dtype))},
         {"dims", Shape(face.shape.begin() + (is_batched && !face.shape.empty() ? 1 : 0), face.shape.end())}});
    if (are_inputs) list.back()["format"] = face.format;
  }
  return list;
}

Json parameters_of(const Model& model) {
  Json parameters = Json::object();
  // Ultralytics reads this as a Python literal, which an object of strings is.
  if (const auto metadata = model.engine().metadata(); !metadata.empty()) {
    parameters["metadata"]["string_value"] = text_of(metadata);
  }
  for (const auto& [key, value] : model.settings().parameters) parameters[key]["string_value"] = value;
  return parameters;
}

Json statistics_of(const Model& model) {
  const Statistics totals = model.statistics();
  Json durations;
  const auto add = [&](const char* name, int64_t count, std::chrono::nanoseconds time) {
    durations[name] = {{"count", count}, {"ns", time.count()}};
  };
  add("success", totals.successes, totals.in_all);
  add("fail", std::accumulate(totals.failures.begin(), totals.failures.end(), int64_t{0}), totals.failing);
  add("queue", totals.successes, totals.in_queue);
  add("compute_input", totals.successes, totals.on_inputs);
  add("compute_infer", totals.successes, totals.running);
  add("compute_output", totals.successes, totals.on_outputs);
  add("cache_hit", 0, {});
  add("cache_miss", 0, {});
  return {{"name", model.settings().name},
          {"version", version_of(model)},
          {"last_inference", totals.last_request.time_since_epoch() / std::chrono::milliseconds(1)},
          {"inference_count", totals.samples},
          {"execution_count", totals.launches},
          {"inference_stats", durations}};
}

}  // namespace

std::string server_metadata() {
  return text_of({{"name", "anybatch"},
                  {"version", ANYBATCH_VERSION},
                  {"extensions", {"classification", "model_configuration", "binary_tensor_data", "statistics"}}});
}

std::string model_metadata(const Catalogue& catalogue, const Model& model) {
  Json versions = Json::array();
  for (const Model* each : catalogue.all(model.settings().name)) versions.push_back(version_of(*each));
  return text_of({{"name", model.settings().name},
                  {"versions", versions},
                  {"platform", platform},
                  {"inputs", tensor_metadata(model.inputs())},
                  {"outputs", tensor_metadata(model.outputs())}});
}

std::string model_config(const Model& model) {
  const Options& options = engine::options_of(model.engine());
  const int64_t most = max_batch_size(model);
  Json config = {{"name", model.settings().name},
                 {"platform", platform},
                 {"backend", "anybatch"},
                 {"max_batch_size", most},
                 {"input", tensor_configs(model.inputs(), most > 0, true)},
                 {"output", tensor_configs(model.outputs(), most > 0, false)},
                 {"parameters", parameters_of(model)}};
  config["instance_group"][0] = {{"kind", engine::gpu_memory_of(model.engine()) ? "KIND_GPU" : "KIND_CPU"},
                                 {"count", 1}};
  Json& batching = config["dynamic_batching"];
  batching["max_queue_delay_microseconds"] = std::llround(options.max_delay * 1e6);
  batching["default_queue_policy"]["max_queue_size"] = options.max_queue;
  return text_of(config);
}

std::string model_statistics(const std::vector<const Model*>& models) {
  Json all = {{"model_stats", Json::array()}};
  for (const Model* model : models) all["model_stats"].push_back(statistics_of(*model));
  return text_of(all);
}

std::string repository_index(const Catalogue& catalogue) {
  Json index = Json::array();
  for (const Model* model : catalogue.all()) {
    index.push_back({{"name", model->settings().name}, {"version", version_of(*model)}, {"state", "READY"}});
  }
  for (const std::string& name : catalogue.failures()) {
    index.push_back({{"name", name}, {"state", "UNAVAILABLE"}, {"reason", "the server's log says why"}});
  }
  return text_of(index);
}

}  // namespace anybatch::server
