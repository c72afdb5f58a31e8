#pragma once

#include "server/models/catalogue.hpp"
#include "server/transport/grpc.hpp"
#include "server/transport/http.hpp"

// What each port answers. A file holds each.
namespace anybatch::server {

HttpReply answer_http(const Catalogue& catalogue, const HttpRequest& request, const Client& client);
GrpcMethod grpc_method(const Catalogue& catalogue, std::string_view path);
HttpReply answer_metrics(const Catalogue& catalogue, const HttpRequest& request);

}  // namespace anybatch::server
