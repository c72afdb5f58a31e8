#include <algorithm>
#include <map>

#include "passes/passes.hpp"

namespace anybatch {
namespace {

/// The start of the smallest gap between the `taken` ranges that holds `bytes`, else their end.
int64_t best_gap(const std::map<int64_t, int64_t>& taken, int64_t bytes) {
  std::optional<std::pair<int64_t, int64_t>> best;  // Size and start.
  int64_t free_from = 0;
  for (const auto& [start, end] : taken) {
    const std::pair gap(start - free_from, free_from);
    if (gap.first >= bytes) best = std::min(best.value_or(gap), gap);
    free_from = end;
  }
  return best ? best->second : free_from;
}

}  // namespace

Plan with_memory_planned(Plan plan) {
  const auto scratch_of = [&](const Kernel& kernel) {
    std::vector<int> buffers = buffers_read(kernel);
    buffers.push_back(buffer_written(kernel));
    std::erase_if(buffers, [&](int buffer) { return plan.buffers[buffer].role != Buffer::Role::scratch; });
    return buffers;
  };
  std::vector<const Kernel*> last_use(plan.buffers.size(), nullptr);
  for (const Kernel& kernel : plan.kernels) {
    for (const int buffer : scratch_of(kernel)) last_use[buffer] = &kernel;
  }

  std::map<int64_t, int64_t> taken;  // From start to end.
  std::vector<bool> is_placed(plan.buffers.size(), false);
  for (const Kernel& kernel : plan.kernels) {
    const std::vector<int> used = scratch_of(kernel);
    for (const int number : used) {
      if (is_placed[number]) continue;
      is_placed[number] = true;
      Buffer& buffer = plan.buffers[number];
      const int64_t bytes = round_up(buffer.bytes(), buffer_alignment);
      buffer.arena_offset = best_gap(taken, bytes);
      taken.emplace(buffer.arena_offset, buffer.arena_offset + bytes);
      plan.arena_bytes = std::max(plan.arena_bytes, buffer.arena_offset + bytes);
    }
    for (const int number : used) {
      if (last_use[number] == &kernel) taken.erase(plan.buffers[number].arena_offset);
    }
  }
  return plan;
}

}  // namespace anybatch
