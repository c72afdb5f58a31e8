#include "server/transport/http.hpp"

#include <array>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/string_body.hpp>

#include "server/protocol/compression.hpp"
#include "server/protocol/json_inference.hpp"

namespace anybatch::server {
namespace {

namespace http = boost::beast::http;
using Parser = http::request_parser<http::string_body>;

HttpReply reply_for(const Refusal& refusal) {
  return {.body = fmt::format(R"({{"error":{}}})", json_string(refusal.what())), .status = refusal.status().http};
}

std::string head_of(const HttpReply& reply, bool keeps_alive) {
  const auto reason = http::obsolete_reason(http::int_to_status(reply.status));
  return fmt::format("HTTP/1.1 {} {}\r\nContent-Type: {}\r\nContent-Length: {}\r\n{}Connection: {}\r\n\r\n",
                     reply.status, std::string(reason), reply.content_type, reply.body.size(),
                     reply.json_bytes ? fmt::format("Inference-Header-Content-Length: {}\r\n", *reply.json_bytes) : "",
                     keeps_alive ? "keep-alive" : "close");
}

Refusal header_too_large() {
  return {status::header_too_large, fmt::format("the header is larger than {} KiB", limits::header_bytes >> 10)};
}

class Session {
 public:
  Session(const Connection& connection, const HttpHandler& handler) : connection_(connection), handler_(handler) {}

  void run() {
    const std::array<const Event*, 1> stop = {&stopping()};
    for (auto idle = limits::patience; !unread_.empty() || connection_.wait(Clock::now() + idle, stop);) {
      if (!answer_one()) return connection_.drain();
      idle = limits::idle;
    }
  }

 private:
  /// Whether another request may follow.
  bool answer_one() {
    Lease lease;
    Parser parser;
    HttpReply reply;
    try {
      read(parser, lease);
      reply = handle(parser.get(), lease);
    } catch (const Disconnected&) {
      throw;
    } catch (...) {
      reply = reply_for(refusal_for(std::current_exception()));
    }
    const bool keeps_alive = parser.is_done() && parser.keep_alive() && !stopping().is_set();
    const bool has_body = parser.get().method() != http::verb::head;
    connection_.write(head_of(reply, keeps_alive), has_body ? reply.body : std::string_view());
    return keeps_alive;
  }

  HttpReply handle(http::request<http::string_body>& message, Lease& lease) const {
    std::string encoding(message[http::field::content_encoding]);
    for (char& c : encoding) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
    const HttpRequest request{std::string(message.method_string()), std::string(message.target()),
                              std::string(message["Inference-Header-Content-Length"]),
                              decompressed(std::move(message.body()), encoding, lease)};
    // A client that closes its half as soon as it has sent looks like one that gave up, so only a long wait counts.
    const auto has_gone = [this, start = Clock::now()] {
      return Clock::now() - start > std::chrono::seconds(1) && connection_.has_closed();
    };
    HttpReply reply = handler_(request, {lease, has_gone});
    lease.take(std::ssize(reply.body));
    return reply;
  }

  void read(Parser& parser, Lease& lease) {
    parser.header_limit(limits::header_bytes);
    parser.body_limit(limits::body_bytes);
    Patience patience;
    while (!parser.is_header_done()) feed(parser, patience, lease);
    if (!parser.is_done() && boost::beast::iequals(parser.get()[http::field::expect], "100-continue")) {
      connection_.write("HTTP/1.1 100 Continue\r\n\r\n");
    }
    parser.eager(true);
    while (!parser.is_done()) feed(parser, patience, lease);
  }

  /// Gives the parser what is unread, and waits for more if it needs that.
  void feed(Parser& parser, Patience& patience, Lease& lease) {
    boost::beast::error_code failure = http::error::need_more;
    if (!unread_.empty()) unread_.erase(0, parser.put(boost::asio::buffer(unread_), failure));
    if (!failure) return;
    if (failure == http::error::body_limit) throw body_too_large();
    if (failure == http::error::header_limit) throw header_too_large();
    if (failure != http::error::need_more) {
      throw Refusal(status::malformed, fmt::format("this is not a request of HTTP/1.1: {}", failure.message()),
                    "gRPC has a port of its own, and TLS needs a proxy");
    }
    if (std::ssize(unread_) > limits::header_bytes) throw header_too_large();  // That of a chunk.
    if (!connection_.wait(patience.deadline())) {
      throw Refusal(status::too_slow, "the rest of the request did not come in time", "check its Content-Length");
    }
    const std::string_view arrived = connection_.read(buffer_);
    lease.take(std::ssize(arrived));
    patience.earn(arrived.size());
    unread_ += arrived;
  }

  const Connection& connection_;
  const HttpHandler& handler_;
  std::vector<char> buffer_ = std::vector<char>(1 << 16);
  std::string unread_;
};

}  // namespace

void serve_http(const Connection& connection, const HttpHandler& handler) { Session(connection, handler).run(); }

std::string http_when_full() {
  const HttpReply reply = reply_for(
      {status::unavailable, fmt::format("the server has {} connections", limits::connections), "try again later"});
  return head_of(reply, false) + reply.body;
}

}  // namespace anybatch::server
