#pragma once

#include <string>
#include <string_view>

#include "server/protocol/limits.hpp"

namespace anybatch::server {

/// `encoding` is gzip, deflate, identity or empty, as HTTP and gRPC name them.
std::string decompressed(std::string body, std::string_view encoding, Lease& lease);

}  // namespace anybatch::server
