#pragma once

#include <optional>

#include "cuda/generate/candidates.hpp"

namespace anybatch::cuda {

/// For testing the back end itself, from the environment.
struct Switches {
  /// ANYBATCH_CUDA_TIER = cores, mma-turing, mma or wgmma: use nothing faster, so that one card tests every tier.
  Tier tier = Tier::wgmma;
  /// ANYBATCH_CUDA_VARIANT = n: tune nothing, and give each kernel its variant n (modulo their number).
  std::optional<std::size_t> variant;
  /// ANYBATCH_CUDA_DEBUG: a barrier that waits too long traps, and the tuner times every variant and prints it.
  bool debug = false;

  static Switches from_environment();
};

}  // namespace anybatch::cuda
