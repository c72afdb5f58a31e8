#pragma once

#include "cuda/resources.hpp"

namespace anybatch::cuda {

std::shared_ptr<GpuMemory> make_gpu_memory(int ordinal, std::shared_ptr<Resources> resources);

}  // namespace anybatch::cuda
