#include "plan/lifetimes.hpp"

#include <algorithm>
#include <map>

namespace anybatch {
namespace {

/// Best fit: the start of the smallest gap between the `taken` ranges that holds `bytes`, else their end.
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

/// A 1x1 convolution may follow any kernel in its launch, and a pool may follow a convolution.
bool may_join(const Kernel& kernel, const Kernel& next) {
  if (const auto* conv = std::get_if<kernel::Conv>(&next.work))
    return conv->input.buffer == buffer_written(kernel) && conv->weights.shape()[1] * conv->weights.shape()[2] == 1;
  const auto* pool = std::get_if<LoopNest>(&next.work);
  return pool != nullptr && pool->inner_loops > 0 && identical(pool->store.at.strides.back(), 0) &&
         std::holds_alternative<kernel::Conv>(kernel.work) &&
         std::ranges::count(buffers_read(next), buffer_written(kernel)) > 0;
}

/// The last kernel that may run in one launch with kernel `first`. What those read is kept until the launch ends.
std::size_t end_of_joint(const Plan& plan, std::size_t first, std::size_t longest_joint) {
  const std::size_t end = std::min(first + longest_joint, plan.kernels.size());
  std::size_t last = first;
  while (last + 1 < end && may_join(plan.kernels[last], plan.kernels[last + 1])) ++last;
  return last;
}

}  // namespace

Lifetimes::Lifetimes(const Plan& plan, std::size_t longest_joint, std::span<const std::size_t> last_beside) {
  const auto scratch_of = [&](const Kernel& kernel) {
    std::vector<int> buffers = buffers_read(kernel);
    buffers.push_back(buffer_written(kernel));
    std::erase_if(buffers, [&](int buffer) { return plan.buffers[buffer].role != Buffer::Role::scratch; });
    return buffers;
  };
  std::map<int, std::size_t> last_use;
  for (std::size_t i = 0; i < plan.kernels.size(); ++i) {
    const std::size_t end = std::max(end_of_joint(plan, i, longest_joint), last_beside.empty() ? i : last_beside[i]);
    for (const int buffer : scratch_of(plan.kernels[i])) last_use[buffer] = std::max(last_use[buffer], end);
  }
  std::vector<std::vector<int>> freed_after(plan.kernels.size());
  for (const auto& [buffer, kernel] : last_use) freed_after[kernel].push_back(buffer);

  std::vector<bool> has_begun(plan.buffers.size(), false);
  for (std::size_t i = 0; i < plan.kernels.size(); ++i) {
    for (const int buffer : scratch_of(plan.kernels[i])) {
      if (!has_begun[buffer]) events_.push_back({buffer, true});
      has_begun[buffer] = true;
    }
    for (const int buffer : freed_after[i]) events_.push_back({buffer, false});
  }
}

int64_t Lifetimes::place(std::span<const int64_t> bytes, std::span<int64_t> offsets) const {
  std::map<int64_t, int64_t> taken;  // From start to end.
  int64_t arena_bytes = 0;
  for (const auto [buffer, begins] : events_) {
    if (bytes[buffer] == 0) continue;
    if (!begins) {
      taken.erase(offsets[buffer]);
      continue;
    }
    const int64_t size = round_up(bytes[buffer], buffer_alignment);
    offsets[buffer] = best_gap(taken, size);
    taken.emplace(offsets[buffer], offsets[buffer] + size);
    arena_bytes = std::max(arena_bytes, offsets[buffer] + size);
  }
  return arena_bytes;
}

int64_t Lifetimes::place(std::vector<Buffer>& buffers) const {
  std::vector<int64_t> bytes(buffers.size());
  std::ranges::transform(buffers, bytes.begin(), &Buffer::bytes);
  std::vector<int64_t> offsets(buffers.size());
  const int64_t arena_bytes = place(bytes, offsets);
  for (std::size_t i = 0; i < buffers.size(); ++i) buffers[i].arena_offset = offsets[i];
  return arena_bytes;
}

}  // namespace anybatch
