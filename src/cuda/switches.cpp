#include "cuda/switches.hpp"

#include <cstdlib>

namespace anybatch::cuda {

Switches Switches::from_environment() {
  Switches switches{.debug = std::getenv("ANYBATCH_CUDA_DEBUG") != nullptr};
  if (const char* number = std::getenv("ANYBATCH_CUDA_VARIANT")) switches.variant = std::strtoul(number, nullptr, 10);
  if (const char* name = std::getenv("ANYBATCH_CUDA_CARD")) switches.card = card_named(name);
  return switches;
}

}  // namespace anybatch::cuda
