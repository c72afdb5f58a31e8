#pragma once

#include "cuda/execute/layout.hpp"

namespace anybatch::cuda {

/// Stands in for weights that a run finds in DRAM, because the model's do not all fit in L2. Each timed launch reads a
/// part of `copies` of its own, after a write to `flush` has pushed them out.
struct ColdWeights {
  DeviceMemory copies;
  DeviceMemory flush;
};

/// Launches a tuned plan's kernels for one layout, in one workspace.
class Launcher {
 public:
  /// `is_awaited` says that the host will read the workspace's report.
  Launcher(const Layout& layout, Workspace& workspace, bool is_awaited);

  /// Queues the tables and all the kernels. Work that repeats is replayed as a CUDA graph. Other work is launched
  /// kernel by kernel, since that overlaps the GPU's work, and updating a graph does not.
  void queue(const Stream& stream) const;
  /// Once an awaited run has ended, fills the workspace's report. That takes a kernel only if the alarm is set.
  void finish_report(const Stream& stream) const;
  /// The seconds that a launch takes within a CUDA graph.
  double time(const TunedPlan::Choice& choice, const ColdWeights* cold = nullptr) const;

 private:
  /// A kernel of the schedule, or the report.
  struct Job {
    const Variant& variant;
    const Function& function;
    std::size_t kernel;
    bool backwards;
  };
  class Packer;

  bool queues_report() const { return tuned_.report && (!is_awaited_ || tuned_.report->checks_inputs); }
  std::size_t job_count() const { return schedule_->size() + (queues_report() ? 1 : 0); }
  Job job(std::size_t place) const;
  Arguments arguments(const Job& job, std::size_t part) const;
  /// For a layout of one part.
  BoundLaunch launch_of(const Job& job) const { return {job.function, job.variant.launch(arguments(job, 0))}; }

  Waits waits() const;
  void upload_tables(const Stream& stream) const;
  void launch_packed(const Stream& stream) const;
  /// Makes the recording hold this layout. If it does but for buffers that have moved, only their users are updated.
  void update(Recording& recording) const;

  const Layout& layout_;
  const TunedPlan& tuned_;
  Workspace& workspace_;
  bool is_awaited_;
  const TunedPlan::Schedule* schedule_ = nullptr;  ///< Null while the plan is being tuned.
  // For each part.
  std::vector<std::vector<Address>> buffers_;
  std::vector<int64_t> samples_before_;
};

}  // namespace anybatch::cuda
