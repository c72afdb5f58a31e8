#pragma once

#include <optional>

#include "cuda/generate/typical_gpu.hpp"

namespace anybatch::cuda {

/// For testing the back end itself, from the environment.
struct Switches {
  /// ANYBATCH_CUDA_CARD = a name such as rtx-2080: run what that card would be given, so that one GPU tests them all.
  std::optional<Card> card;
  /// ANYBATCH_CUDA_VARIANT = n: tune nothing, and give each kernel its variant n (modulo their number).
  std::optional<std::size_t> variant;
  /// ANYBATCH_CUDA_DEBUG: a barrier that waits too long traps, and the tuner times every variant and prints it.
  bool debug = false;

  static Switches from_environment();
};

}  // namespace anybatch::cuda
