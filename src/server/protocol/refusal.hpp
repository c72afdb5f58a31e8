#pragma once

#include <fmt/core.h>

#include <exception>
#include <stdexcept>
#include <string>
#include <string_view>

#include "anybatch/error.hpp"

namespace anybatch::server {

/// How a refusal is numbered in each protocol.
struct Status {
  int http;
  int grpc;

  bool operator==(const Status&) const = default;
};

namespace status {
constexpr Status malformed{400, 3};
constexpr Status forbidden{403, 7};
constexpr Status not_found{404, 5};
constexpr Status no_route{404, 12};
constexpr Status wrong_method{405, 12};
constexpr Status too_slow{408, 4};
constexpr Status too_large{413, 8};
constexpr Status unknown_encoding{415, 12};
constexpr Status header_too_large{431, 8};
constexpr Status cancelled{499, 1};
constexpr Status internal{500, 13};
constexpr Status unavailable{503, 14};
}  // namespace status

/// What a client is told in place of a reply.
class Refusal : public std::runtime_error {
 public:
  Refusal(Status status, std::string_view message, std::string_view hint = {});

  Status status() const { return status_; }

 private:
  Status status_;
};

/// The message and the hint on one line.
std::string one_line(const Error& error);

/// A failure that is not the client's is logged, and the client learns nothing of it, since it may name a path.
Refusal refusal_for(const std::exception_ptr& thrown);

}  // namespace anybatch::server
