#include <algorithm>

#include "cuda/generate/generators.hpp"
#include "cuda/generate/product.hpp"
#include "cuda/generate/wgmma/layer.hpp"

namespace anybatch::cuda {
namespace {

Candidates ordered(const kernel::Ordered& kernel, const Setting& setting) {
  if (std::holds_alternative<op::Recurrence>(kernel.op)) return recurrence(kernel, setting);
  if (std::holds_alternative<op::TopK>(kernel.op)) return top_k(kernel, setting);
  if (std::holds_alternative<op::Nms>(kernel.op)) return nms(kernel, setting);
  return std::holds_alternative<op::Scan>(kernel.op) ? scan(kernel, setting) : scatter(kernel, setting);
}

Candidates candidates_alone(const Kernel& kernel, const Setting& setting) {
  const auto for_conv = [&](const kernel::Conv& conv) {
    std::optional<Candidates> candidates = depthwise(conv, setting);
    if (!candidates) candidates = small_groups(conv, setting);
    if (!candidates) candidates = wgmma_conv(conv, setting);
    return candidates ? *candidates : tiled_product(conv, setting);
  };
  return std::visit(Overloaded{for_conv, [&](const kernel::MatMul& matmul) { return tiled_product(matmul, setting); },
                               [&](const kernel::Attention& work) { return attention(work, setting); },
                               [&](const LoopNest& nest) { return loop_nest(nest, setting); },
                               [&](const kernel::Ordered& work) { return ordered(work, setting); }},
                    kernel.work);
}

}  // namespace

Tier best_tier(int architecture) {
  if (architecture == 90) return Tier::wgmma;  // Later architectures have no wgmma.
  if (architecture >= 80) return Tier::mma;
  return architecture >= 75 ? Tier::mma_turing : Tier::mma_volta;
}

Setting::Setting(const Plan& plan, const Gpu& gpu, bool sizes_vary)
    : plan(plan),
      gpu(gpu),
      sizes_vary(sizes_vary),
      wide_offsets(
          std::ranges::any_of(plan.buffers, [](const Buffer& each) { return each.elements > most_narrow_elements; })),
      reader_counts(count_readers(plan)) {}

std::vector<Candidates> candidates_for(std::size_t first, const Setting& setting) {
  const std::span<const Kernel> kernels = std::span(setting.plan.kernels).subspan(first);
  std::vector<Candidates> all{candidates_alone(kernels.front(), setting)};
  const auto packs = [](const Candidates& each) { return each.variants.front().packing != Packing::apart; };
  for (Candidates& joint : wgmma_joints(kernels, setting)) {
    // The tuner times one size, so it would not see what a joint loses by a launch for each.
    if (!joint.variants.empty() && (packs(joint) || !packs(all.front()))) all.push_back(std::move(joint));
  }
  return all;
}

std::optional<Declined> path_declined(const Kernel& kernel, const Setting& setting) {
  const auto* conv = std::get_if<kernel::Conv>(&kernel.work);
  const auto* matmul = std::get_if<kernel::MatMul>(&kernel.work);
  Declined declined;
  if (conv != nullptr && conv->geometry.groups > 1 && conv->geometry.groups == conv->image[3]) {
    declined = {"depthwise", obstacle_to_depthwise(*conv)};
  } else if (conv != nullptr && conv->geometry.groups > 1 && setting.gpu.tier >= Tier::mma) {
    declined = {"small groups", obstacle_to_small_groups(*conv, setting)};
  } else if (conv != nullptr && setting.gpu.tier == Tier::wgmma) {
    declined = {suits_tiled_wgmma(*conv, setting.plan) ? "TMA" : "wgmma", wgmma::obstacle_to(*conv, setting.plan)};
  } else if (matmul != nullptr && !is_half(element_type(matmul->arithmetic)) && setting.gpu.tier == Tier::wgmma) {
    declined = {"wgmma", "it takes two computed matrices only in 16 bits"};
  }
  return declined.reason.empty() ? std::nullopt : std::optional(declined);
}

}  // namespace anybatch::cuda
