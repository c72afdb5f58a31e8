#pragma once

#include <optional>

#include "cuda/generate/candidates.hpp"

// Each generator has a file, and prints the kernel template of the same name. It returns nothing for a layer that it
// does not support.
namespace anybatch::cuda {

Candidates loop_nest(const LoopNest& nest, const Setting& setting);
Candidates top_k(const kernel::Ordered& kernel, const Setting& setting);
Candidates scatter(const kernel::Ordered& kernel, const Setting& setting);
Candidates scan(const kernel::Ordered& kernel, const Setting& setting);
Candidates nms(const kernel::Ordered& kernel, const Setting& setting);
Candidates recurrence(const kernel::Ordered& kernel, const Setting& setting);
Candidates tiled_product(const kernel::Conv& conv, const Setting& setting);
Candidates tiled_product(const kernel::MatMul& matmul, const Setting& setting);
/// Whether wgmma gives the bits of the tiled GEMM's mma.sync. It would not round to TF32, nor promote FP8's sums.
bool suits_tiled_wgmma(const kernel::Conv& conv, const Plan& plan);
Candidates attention(const kernel::Attention& kernel, const Setting& setting);
std::optional<Candidates> depthwise(const kernel::Conv& conv, const Setting& setting);
/// Why `depthwise` gives nothing. Empty if it takes the layer.
std::string_view obstacle_to_depthwise(const kernel::Conv& conv);
std::optional<Candidates> small_groups(const kernel::Conv& conv, const Setting& setting);
std::string_view obstacle_to_small_groups(const kernel::Conv& conv, const Setting& setting);
std::optional<Candidates> wgmma_conv(const kernel::Conv& conv, const Setting& setting);
/// The joints that fuse the first two or three of `kernels` into one launch.
std::vector<Candidates> wgmma_joints(std::span<const Kernel> kernels, const Setting& setting);

}  // namespace anybatch::cuda
