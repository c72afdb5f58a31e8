#include "base/hash.hpp"

#include <xxhash.h>

namespace anybatch {

std::uint64_t hash_of(std::span<const std::byte> bytes, std::uint64_t seed) {
  return XXH3_64bits_withSeed(bytes.data(), bytes.size(), seed);
}

}  // namespace anybatch
