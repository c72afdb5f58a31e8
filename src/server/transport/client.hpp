#pragma once

#include <functional>

#include "server/protocol/limits.hpp"

namespace anybatch::server {

/// What the handler of a request knows of whoever sent it.
struct Client {
  Lease& lease;
  /// Any thread may ask.
  std::function<bool()> has_gone;
};

}  // namespace anybatch::server
