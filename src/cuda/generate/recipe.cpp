#include <algorithm>

#include "cuda/generate/generators.hpp"

namespace anybatch::cuda {
namespace {

/// Leaves room below 2^31 for tiles, padding and halos that reach past a tensor's end.
constexpr int64_t most_narrow_elements = int64_t{1} << 29;

/// The most that any kernel counts to for one sample.
int64_t largest_count(const Plan& plan) {
  int64_t count = 1;
  for (const Buffer& buffer : plan.buffers) {
    if (!buffer.shared || buffer.elements > most_narrow_elements) count = std::max(count, buffer.elements);
  }
  return count;
}

}  // namespace

Tier best_tier(int architecture) {
  if (architecture == 90) return Tier::wgmma;  // Later GPUs lack it.
  if (architecture >= 80) return Tier::mma;
  return architecture >= 75 ? Tier::mma_turing : Tier::cores;
}

Setting::Setting(const Plan& plan, const Gpu& gpu, bool sizes_vary)
    : plan(plan), gpu(gpu), sizes_vary(sizes_vary), wide_offsets(largest_count(plan) > most_narrow_elements) {}

int64_t Setting::largest_batch() const { return std::max<int64_t>(most_narrow_elements / largest_count(plan), 1); }

Recipe recipe_for(const Kernel& kernel, const Setting& setting) {
  const auto for_conv = [&](const kernel::Conv& conv) {
    std::optional<Recipe> recipe = depthwise(conv, setting);
    if (!recipe) recipe = wgmma_conv(conv, setting);
    return recipe ? *recipe : tiled_product(conv, setting);
  };
  return std::visit(Overloaded{for_conv, [&](const kernel::MatMul& matmul) { return tiled_product(matmul, setting); },
                               [&](const kernel::Attention& work) { return attention(work, setting); },
                               [&](const LoopNest& nest) { return loop_nest(nest, setting); },
                               [&](const kernel::Ordered& work) {
                                 return std::holds_alternative<op::Nms>(work.op) ? nms(work, setting)
                                                                                 : ordered(work, setting);
                               }},
                    kernel.work);
}

}  // namespace anybatch::cuda
