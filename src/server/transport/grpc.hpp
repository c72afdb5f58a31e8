#pragma once

#include <string>

#include "server/transport/client.hpp"
#include "server/transport/connection.hpp"
#include "server/transport/workers.hpp"

// gRPC's calls, on the HTTP/2 of nghttp2.
namespace anybatch::server {

struct GrpcMethod {
  /// Gives the reply to one message. What it throws ends the call.
  std::function<std::string(std::string_view message, const Client&)> answer;
  /// Whether a call has any number of messages. They are answered in their order.
  bool is_stream = false;
};

/// Throws for a path that has no method.
using GrpcRouter = std::function<GrpcMethod(std::string_view path)>;

/// Answers calls, each message on one of `workers`, until the connection closes or idles, or the server stops.
void serve_grpc(const Connection& connection, const GrpcRouter& router, Workers& workers);

}  // namespace anybatch::server
