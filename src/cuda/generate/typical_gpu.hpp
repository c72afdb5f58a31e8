#pragma once

#include "cuda/generate/candidates.hpp"

namespace anybatch::cuda {

/// A common card of an architecture, such as 90 for sm_90, to generate kernels for where there is no GPU. Throws for
/// one that anybatch does not know.
Gpu typical_gpu(int architecture);

}  // namespace anybatch::cuda
