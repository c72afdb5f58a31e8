#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <string_view>

#include "base/hash.hpp"

namespace anybatch {

std::string read_file(const std::filesystem::path& path);
/// Enough of the first bytes of a file to tell its kind by; none if it cannot be read.
std::string read_start(const std::filesystem::path& path);

/// Lets `write` fill a temporary file beside `path`, then renames it: `path` is never seen partly written.
void write_atomically(const std::filesystem::path& path,
                      const std::function<void(const std::filesystem::path& temporary)>& write);
void write_atomically(const std::filesystem::path& path, std::string_view bytes);
/// The same, with all that `produce` hands to its sink.
void write_in_pieces(const std::filesystem::path& path, const std::function<void(const ByteSink&)>& produce);

}  // namespace anybatch
