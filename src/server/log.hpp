#pragma once

#include <fmt/core.h>

#include <string>
#include <string_view>

namespace anybatch::server {

/// Writes one line to stderr. Control characters are spelled out, so that no name can forge a line.
inline void log(std::string_view label, std::string_view message) {
  std::string line = fmt::format("{}: ", label);
  for (const unsigned char c : message) line += c < ' ' || c == 0x7f ? fmt::format("\\x{:02x}", c) : std::string(1, c);
  std::fputs((line + '\n').c_str(), stderr);
}

}  // namespace anybatch::server
