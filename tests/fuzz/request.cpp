// A request to the server, whose first byte says how it comes: 'p' as gRPC's message, 'z' as compressed JSON, and any
// other as JSON, which binary tensors may follow after a zero byte.
#include "base/error.hpp"
#include "harness.hpp"
#include "server/protocol/compression.hpp"
#include "server/protocol/json_inference.hpp"
#include "server/protocol/proto_inference.hpp"

namespace anybatch::fuzz {
namespace {

server::InferRequest read(char kind, std::string body, server::Lease& lease) {
  if (kind == 'p') return server::read_proto_request(body, lease);
  if (kind == 'z') body = server::decompressed(body, "gzip", lease);
  const std::size_t end = body.find('\0');
  if (end == std::string::npos) return server::read_json_request(body, "", lease);
  return server::read_json_request(body.erase(end, 1), std::to_string(end), lease);
}

}  // namespace

void try_input(std::string_view input) {
  if (input.empty()) return;
  try {
    server::Lease lease;
    const server::InferRequest request = read(input.front(), std::string(input.substr(1)), lease);
    for (const server::NamedTensor& tensor : request.inputs) {
      const int64_t count = tensor.type ? tensor.values.size() : std::ssize(tensor.strings);
      ensure(count == element_count(tensor.shape), "an input has the elements that its shape needs");
    }
    const server::InferReply echo{request.model, request.version, request.id, request.inputs};
    server::write_json_reply(echo, request);
    ensure(server::read_address(server::write_proto_reply(echo)).id == request.id, "a reply has its request's id");
  } catch (const server::Refusal& refusal) {
    ensure(refusal.status().http / 100 == 4, "what the parsers refuse is the client's fault");
    server::valid_utf8(refusal.what());
  }
}

}  // namespace anybatch::fuzz
