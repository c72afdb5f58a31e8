#pragma once

#include <list>
#include <mutex>

#include "cuda/runtime/driver.hpp"

namespace anybatch::cuda {

/// Where a plan's buffers lie in a lane, for one batch: the inputs, the error word, the outputs, then the arena.
/// So one copy takes the inputs and clears the word, and one brings back the word and the outputs.
struct Layout {
  Layout(const Plan& plan, int64_t batch);

  int64_t batch;
  std::vector<int64_t> offsets;  ///< Of each buffer but the constants.
  int64_t error_word = 0;
  int64_t staged_bytes = 0;  ///< Up to the end of the outputs.
  int64_t bytes = 0;
};

/// All that one part of a batch needs to itself while it runs: a stream, memory, and the graphs bound to that memory.
class Lane {
 public:
  explicit Lane(const Device& device) : device_(device), stream_(device) {}

  const Stream& stream() const { return stream_; }
  Address address() const { return memory_.address(); }
  std::span<std::byte> staging() const { return staging_.bytes(); }

  void reserve(int64_t bytes, int64_t staged_bytes);
  /// The CUDA graph of what `enqueue` launches, captured only if it is not among the most recently used.
  const Handle& graph(std::uint64_t program, int64_t batch, const std::function<void()>& enqueue);

 private:
  struct Graph {
    std::uint64_t program;
    int64_t batch;
    Handle handle;
  };

  Device device_;
  Stream stream_;
  DeviceMemory memory_;
  PinnedMemory staging_;
  std::list<Graph> graphs_;
};

/// The lanes of one engine. Its plans share them, so memory does not grow with the number of input sizes.
class LanePool {
 public:
  explicit LanePool(Device device) : device_(std::move(device)) {}

  /// The lane comes back when the last copy of the pointer is gone.
  std::shared_ptr<Lane> borrow();
  void free_idle_lanes();

 private:
  Device device_;
  std::mutex mutex_;
  std::vector<std::unique_ptr<Lane>> idle_;
};

}  // namespace anybatch::cuda
