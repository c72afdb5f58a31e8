// Prometheus's text format, with Triton's names.
#include "server/protocol/json_inference.hpp"
#include "server/routes/routes.hpp"

namespace anybatch::server {
namespace {

struct Metric {
  std::string_view name;
  std::string_view help;
  int64_t (*value)(const Statistics&);
  std::string_view type = "counter";
};

template <auto count>
int64_t number(const Statistics& totals) {
  return totals.*count;
}

template <auto time>
int64_t microseconds(const Statistics& totals) {
  return totals.*time / std::chrono::microseconds(1);
}

constexpr auto metrics = std::to_array<Metric>({
    {"request_success", "Requests that were answered", number<&Statistics::successes>},
    {"count", "Samples in those requests", number<&Statistics::samples>},
    {"exec_count", "Launches that ran them", number<&Statistics::launches>},
    {"pending_request_count", "Requests that await their reply", number<&Statistics::pending>, "gauge"},
    {"request_duration_us", "Time from reading a request to its reply", microseconds<&Statistics::in_all>},
    {"queue_duration_us", "Time in the queue", microseconds<&Statistics::in_queue>},
    {"compute_input_duration_us", "Time to decode and check inputs", microseconds<&Statistics::on_inputs>},
    {"compute_infer_duration_us", "Time in launches", microseconds<&Statistics::running>},
    {"compute_output_duration_us", "Time to pick and classify outputs", microseconds<&Statistics::on_outputs>},
});

std::string labels_of(const Model& model) {
  std::string name;
  for (const char c : valid_utf8(model.settings().name)) {
    if (c == '\\' || c == '"' || c == '\n') name += '\\';
    name += c == '\n' ? 'n' : c;
  }
  return fmt::format(R"(model="{}",version="{}")", name, model.settings().version);
}

std::string heading(std::string_view name, std::string_view help, std::string_view type) {
  return fmt::format("# HELP nv_inference_{0} {1}\n# TYPE nv_inference_{0} {2}\n", name, help, type);
}

}  // namespace

HttpReply answer_metrics(const Catalogue& catalogue, const HttpRequest& request) {
  if (request.target.substr(0, request.target.find('?')) != "/metrics") {
    throw Refusal(status::no_route, "this port has only /metrics");
  }
  if (request.method != "GET") throw Refusal(status::wrong_method, "this route takes GET");
  std::vector<std::pair<std::string, Statistics>> models;
  for (const Model* model : catalogue.all()) models.emplace_back(labels_of(*model), model->statistics());
  std::string text;
  for (const Metric& metric : metrics) {
    text += heading(metric.name, metric.help, metric.type);
    for (const auto& [labels, totals] : models) {
      text += fmt::format("nv_inference_{}{{{}}} {}\n", metric.name, labels, metric.value(totals));
    }
  }
  text += heading("request_failure", "Requests that were refused or failed", "counter");
  for (const auto& [labels, totals] : models) {
    for (std::size_t i = 0; i < failure_names.size(); ++i) {
      text += fmt::format("nv_inference_request_failure{{{},reason=\"{}\"}} {}\n", labels, failure_names.at(i),
                          totals.failures.at(i));
    }
  }
  return {std::move(text), "text/plain; version=0.0.4; charset=utf-8"};
}

}  // namespace anybatch::server
