#pragma once

#include "cuda/program.hpp"

namespace anybatch::cuda {

/// Some samples of a run, on their way through one workspace.
///
/// A tensor on the host passes through the workspace's pinned memory. One on the GPU is used where it lies.
class Submission {
 public:
  Submission(const TunedPlan& tuned, const Bindings& bindings, int64_t first, int64_t count, Workspace& workspace,
             Stream stream);

  /// Queues the copies and the kernels.
  void start() const;
  /// Waits if anything comes back to the host, a verdict of the checks too, and hands it over.
  void finish() const;

 private:
  /// An input or an output.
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
