#pragma once

#include "cuda/execute/tuned_plan.hpp"

namespace anybatch::cuda {

/// Consecutive samples of a run that are queued together, on one stream and in one workspace.
///
/// A host tensor is staged through the workspace's pinned memory. A GPU tensor is used in place, if it is aligned.
class Submission {
 public:
  Submission(const TunedPlan& tuned, const Bindings& bindings, int64_t first, int64_t count, Workspace& workspace,
             Stream stream);

  /// Queues the copies and the kernels.
  void start() const;
  /// Synchronizes if a host tensor is involved or the checks must be read now, and then delivers the results.
  void finish() const;

 private:
  /// An input or an output, and where the caller has it.
  struct Crossing {
    int buffer;
    std::byte* outside;
    Memory memory;
    int64_t offset;  ///< In the workspace, and in its pinned memory.
    int64_t bytes;

    bool in_place() const;
  };
  enum class Way : std::uint8_t { in, out };

  void copy(std::span<const Crossing> crossings, Way way) const;

  const TunedPlan& tuned_;
  int64_t first_;
  Layout layout_;
  Workspace& workspace_;
  Stream stream_;
  std::vector<Crossing> inputs_;
  std::vector<Crossing> outputs_;
  std::unique_ptr<std::uint64_t> error_word_;
  std::span<std::optional<int>> failed_checks_;  ///< Of the whole run.
  bool is_awaited_ = false;
};

}  // namespace anybatch::cuda
