// Takes the place of base/system/threads.cpp when the kernels are cross-compiled, since the host has no oneTBB for Arm.
// It claims two threads and runs tasks backwards, so work is still split and its order still changes.
#include "base/system/threads.hpp"

namespace anybatch {

int available_threads() { return 2; }

void with_threads(int /*threads*/, const std::function<void()>& work) { work(); }

void parallel_for(std::int64_t count, const std::function<void(std::int64_t)>& body) {
  while (count > 0) body(--count);
}

}  // namespace anybatch
