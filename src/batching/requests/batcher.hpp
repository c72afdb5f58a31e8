#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <span>

#include "batching/batch.hpp"
#include "batching/requests/reply.hpp"

namespace anybatch::engine {

/// Queues the batches of many callers, and runs those that wait together in one launch. Thread-safe.
class Batcher {
 public:
  /// What the engine does for it. Any of these may throw.
  struct Work {
    std::function<bool(const Batch&)> is_compiled;
    std::function<void(const Batch&, const Listener&)> compile;
    std::function<bool(const Batch&, const Batch&)> can_merge;
    std::function<Outputs(const Batch&, const Listener&)> run;
    /// Gives nothing if one of the batches needs a warning of its own.
    std::function<std::optional<std::vector<Outputs>>(std::span<const Batch>, const Listener&)> run_together;
  };

  struct Settings {
    std::chrono::nanoseconds max_delay{};
    int64_t max_queue = 1;
    int64_t most_samples = 1;  ///< Of a launch. A larger request runs alone.
    int launches_at_once = 1;
  };

  /// Its threads start with the first request.
  Batcher(Work work, Settings settings);
  /// Answers the requests that still wait.
  ~Batcher();

  /// `batch` must own its tensors. Throws, without answering the caller, only if the queue is full.
  void submit(Batch batch, const Caller& caller);

 private:
  class Queue;

  /// A fork leaves the threads behind, so a child abandons the parent's queue.
  void forget_if_forked();

  Work work_;
  Settings settings_;
  std::mutex mutex_;  ///< Guards the pointer.
  std::unique_ptr<Queue> queue_;
};

}  // namespace anybatch::engine
