#include <algorithm>

#include "cuda/generate/generators.hpp"

namespace anybatch::cuda {
namespace {

/// Leaves room below 2^31 for tiles, padding and halos that reach past a tensor's end.
constexpr int64_t most_narrow_elements = int64_t{1} << 29;

/// The largest index that any kernel needs for one sample.
int64_t largest_count(const Plan& plan) {
  int64_t count = 1;
  for (const Buffer& buffer : plan.buffers) {
    if (!buffer.shared || buffer.elements > most_narrow_elements) count = std::max<int64_t>(count, buffer.elements);
  }
  return count;
}

Candidates candidates_alone(const Kernel& kernel, const Setting& setting) {
  const auto for_conv = [&](const kernel::Conv& conv) {
    std::optional<Candidates> candidates = depthwise(conv, setting);
    if (!candidates) candidates = wgmma_conv(conv, setting);
    return candidates ? *candidates : tiled_product(conv, setting);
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

/// Whether kernels can be fused: none may write to arena memory that an earlier one reads as another buffer.
bool keep_apart(std::span<const Kernel> kernels, const Plan& plan) {
  std::vector<int> earlier;
  for (const Kernel& kernel : kernels) {
    const Buffer& written = plan.buffers[buffer_written(kernel)];
    for (const int number : earlier) {
      const Buffer& other = plan.buffers[number];
      if (&other != &written && other.role == Buffer::Role::scratch && written.role == Buffer::Role::scratch &&
          other.arena_offset < written.arena_offset + written.bytes() &&
          written.arena_offset < other.arena_offset + other.bytes()) {
        return false;
      }
    }
    std::ranges::copy(buffers_read(kernel), std::back_inserter(earlier));
  }
  return true;
}

}  // namespace

Tier best_tier(int architecture) {
  if (architecture == 90) return Tier::wgmma;  // Later architectures have no wgmma.
  if (architecture >= 80) return Tier::mma;
  return architecture >= 75 ? Tier::mma_turing : Tier::cores;
}

Setting::Setting(const Plan& plan, const Gpu& gpu, bool sizes_vary)
    : plan(plan),
      gpu(gpu),
      sizes_vary(sizes_vary),
      wide_offsets(largest_count(plan) > most_narrow_elements),
      reader_counts(count_readers(plan)) {}

int64_t Setting::largest_batch() const { return std::max<int64_t>(most_narrow_elements / largest_count(plan), 1); }

std::vector<Candidates> candidates_for(std::size_t first, const Setting& setting) {
  const std::span<const Kernel> kernels = std::span(setting.plan.kernels).subspan(first);
  std::vector<Candidates> all{candidates_alone(kernels.front(), setting)};
  for (Candidates& joint : wgmma_joints(kernels, setting)) {
    if (!joint.variants.empty() && keep_apart(kernels.first(joint.kernels), setting.plan))
      all.push_back(std::move(joint));
  }
  return all;
}

}  // namespace anybatch::cuda
