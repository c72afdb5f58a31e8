#include "passes/fuse/attention.hpp"

#include <algorithm>

#include "passes/passes.hpp"
#include "plan/heads.hpp"

namespace anybatch::fusion {
namespace {

/// Why a kernel cannot run. Empty if it can.
std::string obstacle_to(const kernel::Attention& attention, const Plan& plan, const std::vector<bool>& narrow) {
  const auto& [scores, mix] = std::tie(attention.scores, attention.mix);
  if (scores.arithmetic != mix.arithmetic) return "it needs both products in one precision";
  Sizes loops = mix.epilogue.loops;
  const Size width = std::exchange(loops.back(), mix.depth);
  if (!identical(loops, scores.epilogue.loops)) return "it needs the same heads in both products";
  if (scores.depth.is_free() || width.is_free() || std::max(scores.depth, width) > widest_head)
    return fmt::format("it takes heads of a fixed size up to {}", widest_head);

  const bool takes_halves = mix.arithmetic == Arithmetic::f16 || mix.arithmetic == Arithmetic::bf16;
  const int64_t in_16_bytes = takes_halves ? 8 : 4;
  const auto has_rows = [&](const Access& access, std::size_t along, Size length) {
    const Buffer& buffer = plan.buffers[access.buffer];
    Sizes on_grid = access.at.strides;
    const Size step = std::exchange(on_grid[along], length);
    on_grid.insert(on_grid.end(), {access.at.offset, buffer.sample_stride()});
    return narrow[access.buffer] == takes_halves && identical(step, 1) &&
           std::ranges::all_of(on_grid, [&](Size number) { return known_divisor(number) % in_16_bytes == 0; });
  };
  const std::size_t last = loops.size() - 1;
  const bool is_aligned = has_rows(scores.a, last, scores.depth) && has_rows(scores.b, last - 1, scores.depth) &&
                          has_rows(mix.b, last, width);
  return is_aligned ? "" : "it needs each head's queries, keys and values as contiguous rows, aligned to 16 bytes";
}

}  // namespace

Obstacles obstacles_to(const AttentionKernels& attentions, const Plan& plan) {
  Obstacles obstacles;
  for (const auto& [value, attention] : attentions) {
    if (!attention)
      obstacles[value.origin()] = "it needs scores that follow elementwise from their product, and that only it reads";
  }
  if (attentions.empty() || !obstacles.empty()) return obstacles;
  const std::vector<bool> narrow = narrow_buffers(plan);
  for (const auto& [value, attention] : attentions) {
    std::string obstacle = obstacle_to(attention.value_or(kernel::Attention()), plan, narrow);
    if (!obstacle.empty()) obstacles[value.origin()] = std::move(obstacle);
  }
  return obstacles;
}

}  // namespace anybatch::fusion
