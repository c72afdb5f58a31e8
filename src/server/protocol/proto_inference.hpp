#pragma once

#include "server/protocol/inference.hpp"

// Inference over gRPC. These messages are read and written field by field, so that a shape is checked before its data
// takes memory. The others are in messages.proto.
namespace anybatch::server {

/// Reads a ModelInferRequest.
InferRequest read_proto_request(std::string_view message, Lease& lease);
/// A ModelInferResponse.
std::string write_proto_reply(const InferReply& reply);
/// A ModelStreamInferResponse. `error` is empty, or says why `reply` has no outputs.
std::string write_stream_reply(const InferReply& reply, std::string_view error = {});

/// The model, version and id of a ModelInferRequest. The other requests about a model number the first two likewise.
InferReply read_address(std::string_view message);

}  // namespace anybatch::server
