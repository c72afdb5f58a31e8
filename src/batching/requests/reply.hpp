#pragma once

#include <chrono>
#include <exception>
#include <functional>

#include "anybatch/batch.hpp"
#include "anybatch/listener.hpp"

namespace anybatch::engine {

/// How a submitted request ended: with outputs, with an error, or cancelled.
struct Reply {
  Outputs outputs;
  std::exception_ptr error;
  bool is_cancelled = false;
  std::int64_t samples = 0;
  std::chrono::nanoseconds waited{};
  std::chrono::nanoseconds ran{};
  bool leads_launch = false;  ///< True for one request of each launch, so that launches can be counted.
};

/// Whoever waits for a request. The functions are called on any thread, and must neither block nor own the engine.
struct Caller {
  /// Called once. It must not throw.
  std::function<void(Reply)> answer;
  Listener listener;
  /// Asked just before the request would run.
  std::function<bool()> has_cancelled = [] { return false; };
};

}  // namespace anybatch::engine
