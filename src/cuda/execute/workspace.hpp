#pragma once

#include <list>
#include <mutex>

#include "cuda/driver/driver.hpp"

namespace anybatch::cuda {

/// Where a plan's buffers lie in a workspace, for one batch: the inputs, the error word, the outputs, then the arena.
/// In this order one copy uploads the inputs and resets the word, and one downloads the word and the outputs.
struct Layout {
  Layout(const Plan& plan, int64_t batch);

  int64_t batch;
  std::vector<int64_t> offsets;  ///< Of each buffer but the constants.
  int64_t error_word = 0;
  int64_t staged_bytes = 0;  ///< Up to the end of the outputs.
  int64_t bytes = 0;
};

/// A tuned plan's launches at one batch, as a CUDA graph, and the buffer addresses that they were last given.
struct Recording {
  std::uint64_t plan_id;
  int64_t batch;
  CudaGraph graph;
  std::vector<Address> buffers;
  bool is_awaited;  ///< Whether its last launch reported the checks to the workspace's own words.
};

/// What a submission needs to itself while it runs: a stream, memory, and the CUDA graphs bound to that memory.
class Workspace {
 public:
  explicit Workspace(const Device& device) : device_(device), stream_(device), last_use_(device) {}

  const Device& device() const { return device_; }
  const Stream& stream() const { return stream_; }
  Address address() const { return memory_.address(); }
  std::span<std::byte> staging() const { return staging_.bytes(); }
  void reserve(int64_t bytes, int64_t staged_bytes);

  /// Makes room for the checks: a word for each sample on the GPU, and another on the host. Both are 0 between runs.
  void reserve_checks(int64_t samples);
  const DeviceMemory& failed_checks() const { return failed_checks_; }
  std::span<std::uint32_t> report() const { return report_.words(); }

  /// A run on a caller's stream returns the workspace with work still queued. `leave_on` records an event after that
  /// work, and `take_up_on` makes the next user's stream wait for it.
  void leave_on(const Stream& stream);
  void take_up_on(const Stream& stream);

  /// Null if there is none. Only the most recently used are kept.
  Recording* find(std::uint64_t plan_id, int64_t batch);
  Recording& add(Recording recording);

 private:
  Device device_;
  Stream stream_;
  Event last_use_;
  bool is_left_ = false;
  DeviceMemory memory_;
  PinnedMemory staging_;
  DeviceMemory failed_checks_;
  PinnedMemory report_;
  std::list<Recording> recordings_;
};

/// The workspaces of one engine. Its plans share them, so memory does not grow with the number of input sizes.
class WorkspacePool {
 public:
  explicit WorkspacePool(Device device) : device_(std::move(device)) {}

  /// The workspace returns to the pool when the last copy of the pointer is gone.
  std::shared_ptr<Workspace> borrow();
  void free_idle_workspaces();

 private:
  Device device_;
  std::mutex mutex_;
  std::vector<std::unique_ptr<Workspace>> idle_;
};

}  // namespace anybatch::cuda
