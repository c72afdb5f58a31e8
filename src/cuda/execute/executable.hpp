#pragma once

#include "cuda/execute/tuned_plan.hpp"

namespace anybatch::cuda {

std::unique_ptr<Executable> make_executable(TunedPlan tuned, std::shared_ptr<Resources> resources);

}  // namespace anybatch::cuda
