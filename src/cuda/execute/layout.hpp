#pragma once

#include "cuda/execute/tuned_plan.hpp"

namespace anybatch::cuda {

/// Consecutive samples of one size.
struct Part {
  const SizedPlan* sized;
  const Bindings* bindings;  ///< Null if the samples are only imagined, as the tuner's are.
  int64_t first;             ///< Among the samples of the bindings.
  int64_t count;
};

/// Where the buffers of some parts lie in a workspace. Each buffer holds the samples of them all end to end, unpadded.
///
/// The arena comes first, then the tables. Inputs and outputs that the caller has on the host come last, so that one
/// copy from pinned memory brings all those inputs, and one takes all those outputs. Past the end of the GPU's memory
/// lie those that kernels use in the pinned memory itself.
struct Layout {
  /// Some bytes of an input or an output, which are to be copied.
  struct Crossing {
    std::byte* outside;
    Memory memory;
    int64_t offset;  ///< In the workspace.
    int64_t bytes;
  };

  /// `may_map` says that the GPU's memory is the host's, so that a copy from one to the other gains little.
  explicit Layout(std::vector<Part> parts, bool may_map = false);

  const TunedPlan& tuned() const { return parts.front().sized->tuned; }
  int64_t staged_bytes() const { return end - staged_inputs; }

  std::vector<Part> parts;
  int64_t samples = 0;
  double work = 0;            ///< In samples of the example's size.
  bool has_branches = false;  ///< Whether its arena lets kernels run side by side.
  std::vector<int64_t> offsets;
  /// A caller's tensor on the GPU is used where it is, if it is aligned and there is only one part.
  std::vector<std::pair<int, Address>> in_place;
  std::vector<int> mapped;  ///< The buffers that have no copy on the GPU.
  std::vector<Crossing> inputs;
  std::vector<Crossing> outputs;

  // Where each region begins.
  int64_t tables = 0;
  int64_t staged_inputs = 0;
  int64_t staged_outputs = 0;
  int64_t bytes = 0;  ///< Of the GPU's memory, and so where the mapped buffers begin.
  int64_t end = 0;
};

/// Cuts the parts into about `pieces` layouts of equal cost. `costs` has that of one sample of each part.
std::vector<Layout> cut(std::span<const Part> parts, std::span<const double> costs, double pieces, bool may_map);

}  // namespace anybatch::cuda
