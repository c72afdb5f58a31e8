#pragma once

#include "cuda/execute/tuned_plan.hpp"

namespace anybatch::cuda {

/// A plan of fixed sizes is a family of one, whose executable is that at no sizes.
std::unique_ptr<Family> make_family(std::shared_ptr<const TunedPlan> tuned, std::shared_ptr<Resources> resources);

}  // namespace anybatch::cuda
