#pragma once

#include <span>
#include <string_view>

#include "cuda/generate/candidates.hpp"

namespace anybatch::cuda {

/// A card that people own, to generate kernels for where there is no GPU, or to imitate on another.
struct Card {
  std::string_view name;
  int architecture;
  int sm_count;
  int shared_kilobytes_per_sm;
  bool shares_host_memory = false;

  Gpu gpu() const { return {architecture, sm_count, shared_kilobytes_per_sm * int64_t{1024}, best_tier(architecture)}; }
};

/// Oldest first.
std::span<const Card> known_cards();
/// Throws for a name that none of them has.
const Card& card_named(std::string_view name);
/// A common card of an architecture, such as 90 for sm_90. Throws for one that anybatch does not know.
Gpu typical_gpu(int architecture);

}  // namespace anybatch::cuda
