#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

namespace anybatch {

/// XXH3, 64 bits. Engine files store it, so it never changes.
std::uint64_t hash_of(std::span<const std::byte> bytes, std::uint64_t seed = 0);
inline std::uint64_t hash_of(std::string_view text, std::uint64_t seed = 0) {
  return hash_of(std::as_bytes(std::span(text)), seed);
}

}  // namespace anybatch
