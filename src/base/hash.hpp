#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string_view>

namespace anybatch {

/// XXH3, 64 bits. Engine files store it, so it never changes.
std::uint64_t hash_of(std::span<const std::byte> bytes, std::uint64_t seed = 0);
inline std::uint64_t hash_of(std::string_view text, std::uint64_t seed = 0) {
  return hash_of(std::as_bytes(std::span(text)), seed);
}

using ByteSink = std::function<void(std::string_view)>;
/// The same hash, of all that `produce` hands to its sink.
std::uint64_t hash_of_pieces(const std::function<void(const ByteSink&)>& produce);

}  // namespace anybatch
