#pragma once

#include <optional>
#include <string>

#include "server/transport/client.hpp"
#include "server/transport/connection.hpp"

// HTTP/1.1, as Boost.Beast parses it.
namespace anybatch::server {

struct HttpRequest {
  std::string method;
  std::string target;
  std::string json_bytes;  ///< The header Inference-Header-Content-Length.
  std::string body;        ///< Decompressed.
};

/// Nothing from a request or a model goes into a header.
struct HttpReply {
  std::string body;
  std::string_view content_type = "application/json";
  int status = 200;
  std::optional<std::size_t> json_bytes;
};

/// What it throws is the client's refusal.
using HttpHandler = std::function<HttpReply(const HttpRequest&, const Client&)>;

/// Answers one request after another, until the connection closes or idles, or the server stops.
void serve_http(const Connection& connection, const HttpHandler& handler);
/// The whole reply to a connection past the limit.
std::string http_when_full();

}  // namespace anybatch::server
