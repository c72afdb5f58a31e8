#pragma once

#include <map>

#include "cuda/generate/candidates.hpp"

namespace anybatch::cuda {

/// For each set of candidates, the numbers of some variants, lowest estimate first. Only a joint's list may be empty.
using Shortlists = std::map<const Candidates*, std::vector<std::size_t>>;

/// Each variant that is timed must be compiled first, so only those are listed whose estimates give them a chance to be
/// in the fastest schedule. `by_kernel` has the candidates that start at each kernel.
Shortlists shortlists(const std::vector<std::vector<Candidates>>& by_kernel, int64_t batch);

}  // namespace anybatch::cuda
