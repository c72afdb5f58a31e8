#pragma once

#include <functional>
#include <string>

#include "server/transport/connection.hpp"

namespace anybatch::server {

/// A port that is bound at once, so that a conflict shows before the models are built, and is opened later.
class Port {
 public:
  using Session = std::function<void(const Connection&)>;

  /// With `number` 0 the system picks a free one. `flag` is how a user sets it.
  Port(const std::string& host, const std::string& number, std::string_view flag);

  /// Such as "127.0.0.1:8000".
  std::string address() const;
  void open() const;
  /// Gives each connection a thread for `serve`, until the server is stopping and all have ended. One past the limit
  /// is sent `when_full`.
  void accept(const Session& serve, std::string_view when_full) const;

 private:
  Descriptor socket_;
};

}  // namespace anybatch::server
