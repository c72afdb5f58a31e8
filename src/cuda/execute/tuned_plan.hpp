#pragma once

#include <set>

#include "cuda/execute/branches.hpp"
#include "cuda/resources.hpp"
#include "plan/lifetimes.hpp"

namespace anybatch::cuda {

/// A number that is not 0, and is never given again.
std::uint64_t new_id();

/// What a plan that checks values or indices needs beside its own kernels.
struct CheckReport {
  CheckReport(Variant kernel, const Plan& plan, Resources& resources);

  Variant variant;
  Function function;
  /// Whether it can mark a failed sample by NaN. If not, each run must wait for its checks.
  bool spoils_outputs;
  bool checks_inputs;       ///< Whether the kernel has checks of its own.
  PinnedMemory late_words;  ///< Take the failures of runs that did not wait.
};

/// A plan with its constants on the GPU and a choice of code for each kernel. Its sizes may be free.
struct TunedPlan {
  /// One launch, which does the work of `kernels` kernels from number `first` on.
  struct Choice {
    std::size_t first;
    std::size_t kernels;
    Variant variant;
    Function function;
  };
  struct Schedule : std::vector<Choice> {
    std::uint64_t id = new_id();  ///< Tells its CUDA graph from those of other plans that share the workspaces.
  };

  TunedPlan(Plan planned, std::size_t longest_joint);

  /// The schedule that was tuned for the nearest amount of work, counted in samples of the example's size.
  const Schedule& schedule_for(double samples) const;
  /// The plan's own checks are followed by one for the indices of each kernel.
  std::size_t index_check_of(std::size_t kernel) const { return plan.checks.size() + kernel; }
  /// What failing check number `check` means for a sample.
  LateFailure failure_of(std::size_t check, int64_t sample) const;

  Plan plan;
  Lifetimes lifetimes;
  std::optional<Branches> branches;
  std::optional<Lifetimes> lifetimes_in_branches;
  std::vector<int> tables;
  std::map<int, std::vector<std::size_t>> users;  ///< The kernels that touch each input, output and table.
  std::set<int> reread;             ///< The operands of products and of sorting, which read each element many times.
  std::vector<Size> multiply_adds;  ///< Of each kernel.
  /// The multiply-adds of its products with weights, which are what the schedules differ in.
  Size work = 0;
  std::optional<CheckReport> report;
  bool has_crews = false;  ///< Whether any kernel may need the workspace's memory for them.

  std::set<std::shared_ptr<const DeviceMemory>> held;  ///< The constants and the packed weights, tied ones once.
  std::vector<Address> constants;                      ///< For each buffer, or 0.
  std::vector<Address> weights;                        ///< For each kernel.
  std::vector<int64_t> weight_sizes;                   ///< Likewise, in bytes.
  std::map<int64_t, Schedule> schedules;               ///< By the batch that each was chosen for.
  int64_t room = 0;                                    ///< The bytes that workspaces may take.
};

/// What a tuned plan comes to at one size. It is cheap to make, since a list of texts may need one for each sample.
class SizedPlan {
 public:
  /// The scratch buffers of one sample. For a batch of n, offsets and size are n times these.
  struct Arena {
    std::vector<int64_t> offsets;
    int64_t bytes = 0;
  };

  SizedPlan(const TunedPlan& tuned, SizeValues sizes);

  /// Placed when first asked for, which it never is if this size only runs beside others. The one `for_branches` lets
  /// them run side by side.
  const Arena& arena(bool for_branches) const;

  const TunedPlan& tuned;
  const std::uint64_t id;
  const SizeValues sizes;
  std::vector<int64_t> bytes;           ///< Of each buffer, for one sample.
  std::vector<int64_t> sample_strides;  ///< The same, but 0 for a shared buffer.
  std::vector<std::byte> tables;        ///< End to end, each padded to `buffer_alignment`.
  int64_t largest_count = 1;            ///< The largest index that any kernel needs for one sample.
  double weight = 1;                    ///< A sample's work, in samples of the example's size.

 private:
  mutable std::array<std::once_flag, 2> is_placed_;
  mutable std::array<Arena, 2> arenas_;
};

}  // namespace anybatch::cuda
