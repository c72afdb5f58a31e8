#include <charconv>

#include "server/protocol/json_inference.hpp"
#include "server/routes/descriptions.hpp"
#include "server/routes/routes.hpp"

namespace anybatch::server {
namespace {

std::string percent_decoded(std::string_view text) {
  std::string plain;
  for (std::size_t at = 0; at < text.size(); ++at) {
    auto byte = static_cast<unsigned char>(text[at]);
    const char* digits = text.data() + at + 1;
    if (unsigned char coded = 0;
        byte == '%' && at + 2 < text.size() && std::from_chars(digits, digits + 2, coded, 16).ptr == digits + 2) {
      byte = coded;
      at += 2;
    }
    plain += static_cast<char>(byte);
  }
  return plain;
}

/// Takes the next segment off the front of `path`, if it follows `prefix`.
std::string take_after(std::string_view prefix, std::string_view& path) {
  if (!path.starts_with(prefix)) return {};
  const std::string_view segment = path.substr(prefix.size(), path.find('/', prefix.size()) - prefix.size());
  path.remove_prefix(prefix.size() + segment.size());
  return percent_decoded(segment);
}

HttpReply infer(const Model& model, const HttpRequest& request, const Client& client) {
  const InferRequest asked = request.json_bytes == "0"
                                 ? model.bare_request(request.body, client.lease)
                                 : read_json_request(request.body, request.json_bytes, client.lease);
  JsonReply reply = write_json_reply(model.infer(asked, client), asked);
  return {std::move(reply.body), reply.json_bytes ? "application/octet-stream" : "application/json", 200,
          reply.json_bytes};
}

}  // namespace

HttpReply answer_http(const Catalogue& catalogue, const HttpRequest& request, const Client& client) {
  std::string_view path = std::string_view(request.target).substr(0, request.target.find('?'));
  const auto is = [&](std::string_view method, std::string_view route) {
    if (path != route || request.method == method) return path == route;
    throw Refusal(status::wrong_method, fmt::format("this route takes {}, not {}", method, request.method));
  };
  if (is("GET", "/v2/health/live") || is("GET", "/v2/health/ready")) return {};
  if (is("GET", "/v2")) return {server_metadata()};
  if (is("GET", "/v2/models/stats")) return {model_statistics(catalogue.all())};
  if (is("POST", "/v2/repository/index")) return {repository_index(catalogue)};
  if (path.starts_with("/v2/repository/models/")) throw no_model_control();
  if (const std::string name = take_after("/v2/models/", path); !name.empty()) {
    const std::string version = take_after("/versions/", path);
    if (is("POST", "/infer")) return infer(catalogue.find(name, version), request, client);
    if (is("GET", "/ready")) return {.status = catalogue.has(name, version) ? 200 : 400};
    if (is("GET", "")) return {model_metadata(catalogue, catalogue.find(name, version))};
    if (is("GET", "/config")) return {model_config(catalogue.find(name, version))};
    if (is("GET", "/stats")) return {model_statistics(catalogue.all(name, version))};
  }
  throw Refusal(status::no_route, fmt::format("there is no route '{}'", request.target),
                "GET /v2/models/NAME describes a model, and POST /v2/models/NAME/infer runs it");
}

}  // namespace anybatch::server
