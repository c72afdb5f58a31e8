#include <google/protobuf/util/json_util.h>

#include "base/error.hpp"
#include "messages.pb.h"
#include "server/protocol/json_inference.hpp"
#include "server/protocol/proto_inference.hpp"
#include "server/routes/descriptions.hpp"
#include "server/routes/routes.hpp"

namespace anybatch::server {
namespace {

/// A method whose request names at most a model and a version, and whose reply is what `describe` gives as JSON.
template <class Reply>
GrpcMethod describing(
    const std::function<std::string(const std::string& model, const std::string& version)>& describe) {
  return {[describe](std::string_view message, const Client&) {
    const InferReply address = read_address(message);
    Reply reply;
    const auto status = google::protobuf::util::JsonStringToMessage(describe(address.model, address.version), &reply);
    ensure(status.ok(), "a description has the fields of its message");
    return reply.SerializeAsString();
  }};
}

InferReply infer(const Catalogue& catalogue, std::string_view message, const Client& client) {
  const InferRequest request = read_proto_request(message, client.lease);
  return catalogue.find(request.model, request.version).infer(request, client);
}

/// A failure is this message's reply, and the stream goes on.
std::string infer_in_stream(const Catalogue& catalogue, std::string_view message, const Client& client) {
  InferReply address;
  try {
    address.id = read_address(message).id;
    return write_stream_reply(infer(catalogue, message, client));
  } catch (...) {
    return write_stream_reply(address, valid_utf8(refusal_for(std::current_exception()).what()));
  }
}

}  // namespace

GrpcMethod grpc_method(const Catalogue& catalogue, std::string_view path) {
  constexpr std::string_view service = "/inference.GRPCInferenceService/";
  const std::string_view method = path.starts_with(service) ? path.substr(service.size()) : "";
  using Name = const std::string&;
  if (method == "ModelInfer") {
    return {[&](std::string_view message, const Client& client) {
      return write_proto_reply(infer(catalogue, message, client));
    }};
  }
  if (method == "ModelStreamInfer") return {std::bind_front(infer_in_stream, std::cref(catalogue)), true};
  if (method == "ServerLive" || method == "ServerReady") {
    return describing<messages::Readiness>([](Name, Name) { return R"({"ready": true})"; });
  }
  if (method == "ModelReady") {
    return describing<messages::Readiness>(
        [&](Name model, Name version) { return fmt::format(R"({{"ready": {}}})", catalogue.has(model, version)); });
  }
  if (method == "ServerMetadata") {
    return describing<messages::ServerMetadataResponse>([](Name, Name) { return server_metadata(); });
  }
  if (method == "ModelMetadata") {
    return describing<messages::ModelMetadataResponse>(
        [&](Name model, Name version) { return model_metadata(catalogue, catalogue.find(model, version)); });
  }
  if (method == "ModelConfig") {
    return describing<messages::ModelConfigResponse>([&](Name model, Name version) {
      return fmt::format(R"({{"config": {}}})", model_config(catalogue.find(model, version)));
    });
  }
  if (method == "ModelStatistics") {
    return describing<messages::ModelStatisticsResponse>(
        [&](Name model, Name version) { return model_statistics(catalogue.all(model, version)); });
  }
  if (method == "RepositoryIndex") {
    return {[&](std::string_view, const Client& client) {
      const auto index = [&](Name, Name) { return fmt::format(R"({{"models": {}}})", repository_index(catalogue)); };
      return describing<messages::RepositoryIndexResponse>(index).answer({}, client);
    }};
  }
  if (method.starts_with("RepositoryModel")) throw no_model_control();
  throw Refusal(status::no_route, fmt::format("there is no method '{}'", path));
}

}  // namespace anybatch::server
