#pragma once

#include <list>
#include <mutex>

#include "cuda/driver/driver.hpp"

namespace anybatch::cuda {

/// The CUDA graph of one schedule. There is one whatever the batch and the sizes, and its nodes are updated for those.
struct Recording {
  using Work = std::pair<std::uint64_t, int64_t>;  ///< The id of a SizedPlan, and a batch.

  std::uint64_t schedule;
  Work last;  ///< What the schedule last ran, by the graph or not.
  std::optional<CudaGraph> graph;
  // What the graph's nodes were last given.
  Work held;
  std::vector<Address> buffers;
  std::vector<std::uint64_t> report;
};

/// What a submission needs to itself while it runs: a stream, memory, and the CUDA graphs bound to that memory.
class Workspace {
 public:
  explicit Workspace(const Device& device) : device_(device), stream_(device), last_use_(device) {}

  const Device& device() const { return device_; }
  const Stream& stream() const { return stream_; }
  Address address() const { return memory_.address(); }
  std::span<std::byte> staging() const { return staging_.bytes(); }
  /// Memory that has to grow takes up to `most_bytes`, as sizes that have grown are likely to go on.
  void reserve(int64_t bytes, int64_t staged_bytes, int64_t most_bytes = 0);

  /// For the tables of launches that serve several sizes. `reserve_launch_tables` says whether they had to move.
  const DeviceMemory& launch_tables() const { return launch_tables_; }
  bool reserve_launch_tables(int64_t bytes);

  /// Through which the blocks of one launch work together. Its meeting places are 0 between launches.
  const DeviceMemory& crew_memory() const { return crew_memory_; }
  void reserve_crew_memory();

  /// Makes room for the checks: a word for each sample on the GPU, and another on the host. Both are 0 between runs.
  void reserve_checks(int64_t samples);
  const DeviceMemory& failed_checks() const { return failed_checks_; }
  std::span<std::uint32_t> report() const { return report_.words(); }
  /// Kernels set it when a sample fails a check. It may be left over from a run that reported by itself.
  std::uint32_t* alarm() const { return alarm_.words().data(); }

  /// A run on a caller's stream returns the workspace with work still queued. `leave_on` records an event after that
  /// work, and `take_up_on` makes the next user's stream wait for it.
  void leave_on(const Stream& stream);
  void take_up_on(const Stream& stream);

  /// An empty one if there is none. Only the most recently used are kept.
  Recording& recording_of(std::uint64_t schedule);

 private:
  Device device_;
  Stream stream_;
  Event last_use_;
  bool is_left_ = false;
  DeviceMemory memory_;
  PinnedMemory staging_;
  DeviceMemory launch_tables_;
  DeviceMemory crew_memory_;
  DeviceMemory failed_checks_;
  PinnedMemory report_;
  PinnedMemory alarm_;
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
