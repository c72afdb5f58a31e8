#pragma once

#include "cuda/execute/tuned_plan.hpp"

namespace anybatch::cuda {

/// Makes a schedule for each batch to tune for: it finds the fastest variant in each set of candidates, then the
/// fastest series of those that covers each kernel once. `by_kernel` has the candidates that start at each kernel. All
/// variants give the same bits, so tuning changes only the speed.
/// A plan with free sizes is timed at its `example`.
std::map<int64_t, TunedPlan::Schedule> choose_variants(const SizedPlan& example,
                                                       const std::vector<std::vector<Candidates>>& by_kernel,
                                                       bool sizes_vary, Resources& resources, const Listener& listener);

}  // namespace anybatch::cuda
