#pragma once

#include "cuda/generate/printer.hpp"
#include "cuda/generate/wgmma/tiling.hpp"

// Prints a layer for the wgmma kernels. Each has a namespace of its own, `name`, since a kernel may have two.
namespace anybatch::cuda::wgmma {

/// All that the variants of a layer have in common.
void print_layer(Printer& out, const Layer& layer, std::string_view name);
/// What depends on the tiling, and then an include of `header`, which uses it.
void print_tiling(Printer& out, const Layer& layer, const Tiling& tiling, std::string_view name,
                  std::string_view header);

}  // namespace anybatch::cuda::wgmma
