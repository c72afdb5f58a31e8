// Takes the place of base/system/threads.cpp under ThreadSanitizer, which cannot see how a prebuilt oneTBB hands tasks
// over and would report each as a race. It claims four threads on any machine.
#include <algorithm>
#include <future>
#include <vector>

#include "base/system/threads.hpp"

namespace anybatch {

int available_threads() { return 4; }

int current_threads() { return available_threads(); }

void with_threads(int /*threads*/, const std::function<void()>& work) { work(); }

void parallel_for(std::int64_t count, const std::function<void(std::int64_t)>& body) {
  if (count == 1) return body(0);
  const std::int64_t threads = std::min<std::int64_t>(count, available_threads());
  std::vector<std::future<void>> workers(threads);
  for (std::int64_t first = 0; first < threads; ++first) {
    workers[first] = std::async(std::launch::async, [&, first] {
      for (std::int64_t i = first; i < count; i += threads) body(i);
    });
  }
  for (std::future<void>& worker : workers) worker.get();
}

}  // namespace anybatch
