#pragma once

#include "cuda/generate/printer.hpp"
#include "cuda/generate/wgmma/layer.hpp"

// The joints that save a small kernel's launch after a convolution.
namespace anybatch::cuda::wgmma {

/// The layer fused with a pool or a mean, if that alone reads its result.
std::optional<Layer> pooled_by(const LoopNest& nest, Layer layer, const Setting& setting);
/// Prints the namespace `pool`, for kernels/wgmma_pool.cuh.
void print_pool(Printer& out, const Layer& layer, const Pool& pool);

/// Two layers on few rows with a narrow result between them, as in a squeeze-and-excite block.
std::optional<Candidates> squeeze_and_excite(Layer layer, Layer next, const Setting& setting);

}  // namespace anybatch::cuda::wgmma
