#include "base/system/threads.hpp"

#include <oneapi/tbb/info.h>
#include <oneapi/tbb/parallel_for.h>
#include <oneapi/tbb/task_arena.h>

#include <algorithm>
#include <map>

#include "base/system/cgroup.hpp"

namespace anybatch {

int available_threads() {
  static const std::optional<int> quota = Cgroup().cpus();
  const int cpus = tbb::info::default_concurrency();
  return std::min(cpus, quota.value_or(cpus));
}

int current_threads() { return tbb::this_task_arena::max_concurrency(); }

void with_threads(int threads, const std::function<void()>& work) {
  // An arena for each calling thread, so that concurrent runs do not queue for one, kept because it is dear to make.
  thread_local std::map<int, tbb::task_arena> arenas;
  const int usable = std::clamp(threads, 1, available_threads());
  arenas.try_emplace(usable, usable).first->second.execute(work);
}

void parallel_for(std::int64_t count, const std::function<void(std::int64_t)>& body) {
  if (count == 1) return body(0);
  // Isolated, so that a thread that waits here never starts an outer task and with it reuses its own scratch memory.
  tbb::this_task_arena::isolate([&] { tbb::parallel_for(std::int64_t{0}, count, body); });
}

}  // namespace anybatch
