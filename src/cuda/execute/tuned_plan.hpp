#pragma once

#include "cuda/resources.hpp"

namespace anybatch::cuda {

/// Reads and clears a word of pinned memory in which kernels/report.cuh leaves the number of a failed check.
std::optional<int> take_failed_check(std::uint32_t& word);

/// What a plan with checks needs beside its own kernels.
struct CheckReport {
  CheckReport(const Setting& setting, Resources& resources);

  bool uses(int buffer, bool is_awaited) const;

  Variant variant;
  Function function;
  std::vector<int> checked_inputs;
  std::vector<int> spoiled_outputs;  ///< If there are none, each run must wait for its checks.
  PinnedMemory late_word;            ///< Takes the failures of runs that did not wait.
};

/// A plan with its constants on the GPU and a choice of code for each kernel.
struct TunedPlan {
  /// One launch, which does the work of `kernels` kernels from number `first` on.
  struct Choice {
    std::size_t first;
    std::size_t kernels;
    Variant variant;
    Function function;
  };
  using Schedule = std::vector<Choice>;

  explicit TunedPlan(Plan planned);

  /// The schedule that was tuned for the nearest batch.
  const Schedule& schedule_for(int64_t batch) const;

  std::uint64_t id;  ///< Tells its CUDA graphs from those of other plans that share the workspaces.
  Plan plan;
  std::map<int, std::vector<std::size_t>> users;  ///< The kernels that touch each input and output.
  bool checks_indices = false;
  std::optional<CheckReport> report;
  std::vector<std::shared_ptr<const DeviceMemory>> constants;  ///< For each buffer.
  std::vector<std::shared_ptr<const DeviceMemory>> weights;    ///< Packed, for each kernel.
  std::vector<Address> weight_addresses;
  std::map<int64_t, Schedule> schedules;  ///< By the batch that each was chosen for.

  /// The most samples in one submission, and whether memory allows a second workspace.
  int64_t largest_submission = 1;
  bool has_room_for_two_workspaces = true;
};

/// Launches a tuned plan's kernels in one workspace, at one batch.
class Launcher {
 public:
  Launcher(const TunedPlan& tuned, const Layout& layout, Workspace& workspace);

  /// Makes the kernels use a buffer at an address outside the workspace.
  void move(int buffer, Address address) { buffers_[buffer] = address; }
  /// Queues all the kernels as a CUDA graph, which is built once for a batch. If a buffer has moved, only the nodes
  /// that use it are updated. `is_awaited` says that the host will read the workspace's report.
  void replay(const Stream& stream, bool is_awaited) const;
  /// The seconds that a launch takes within a CUDA graph.
  double time(const TunedPlan::Choice& choice) const;

 private:
  /// `place` is the launch's index in the schedule.
  BoundLaunch launch_of(const TunedPlan::Choice& choice, std::size_t place) const;
  BoundLaunch launch_of_report(bool is_awaited) const;
  Addresses addresses(std::size_t kernel, bool backwards) const;
  Recording record(const TunedPlan::Schedule& schedule, bool is_awaited) const;

  const TunedPlan& tuned_;
  const Layout& layout_;
  Workspace& workspace_;
  std::vector<Address> buffers_;
};

}  // namespace anybatch::cuda
