#include "cuda/switches.hpp"

#include <algorithm>
#include <cstdlib>

#include "base/error.hpp"

namespace anybatch::cuda {

Switches Switches::from_environment() {
  Switches switches{.debug = std::getenv("ANYBATCH_CUDA_DEBUG") != nullptr};
  if (const char* number = std::getenv("ANYBATCH_CUDA_VARIANT")) switches.variant = std::strtoul(number, nullptr, 10);
  if (const char* name = std::getenv("ANYBATCH_CUDA_TIER")) {
    constexpr std::array<std::string_view, 4> names{"cores", "mma-turing", "mma", "wgmma"};
    const auto* const found = std::ranges::find(names, name);
    if (found == names.end()) {
      throw Error(ErrorKind::bad_option, fmt::format("ANYBATCH_CUDA_TIER is '{}'", name),
                  "use cores, mma-turing, mma or wgmma");
    }
    switches.tier = static_cast<Tier>(found - names.begin());
  }
  return switches;
}

}  // namespace anybatch::cuda
