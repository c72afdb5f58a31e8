#pragma once

#include <cstdint>
#include <functional>

namespace anybatch {

/// The CPUs that this process may use.
int available_threads();
/// The most threads that `parallel_for` would use here.
int current_threads();

/// Runs `work`, inside which `parallel_for` uses at most `threads` threads.
void with_threads(int threads, const std::function<void()>& work);

/// Calls `body(i)` for each i in [0, count), in any order. Calls may nest; an exception reaches the caller.
void parallel_for(std::int64_t count, const std::function<void(std::int64_t)>& body);

}  // namespace anybatch
