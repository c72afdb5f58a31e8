#pragma once

#include "server/protocol/inference.hpp"

// Inference over HTTP: JSON, which the bytes of binary tensors may follow.
namespace anybatch::server {

/// `json_bytes` is the value of the header Inference-Header-Content-Length, or empty if the body is all JSON.
InferRequest read_json_request(std::string_view body, std::string_view json_bytes, Lease& lease);

struct JsonReply {
  std::string body;
  std::optional<std::size_t> json_bytes;  ///< If binary tensors follow the JSON.
};
JsonReply write_json_reply(const InferReply& reply, const InferRequest& request);

/// In quotes and escaped. Bytes that are not UTF-8 become U+FFFD.
std::string json_string(std::string_view text);
/// The same repair alone, for protobuf and Prometheus, which refuse such bytes.
std::string valid_utf8(std::string_view text);

}  // namespace anybatch::server
