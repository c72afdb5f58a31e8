#pragma once

#include "base/sizes/trace.hpp"
#include "plan/plan.hpp"

// A plan that was made under a SizeTrace serves all the sizes that pass its guards. These put numbers in it. They only
// read the trace, so any thread may call them.
namespace anybatch {

bool has_free_sizes(const Plan& plan);
/// Whether a kernel, or the size of a buffer that it touches, follows the free sizes.
bool has_free_sizes(const Plan& plan, const Kernel& kernel);

Tensor contents_at(op::Table table, const SizeValues& sizes);
Kernel at_sizes(Kernel kernel, const SizeValues& sizes);
/// With its tables filled. The arena's offsets are left to Lifetimes.
std::vector<Buffer> at_sizes(std::vector<Buffer> buffers, const SizeValues& sizes);
Plan at_sizes(Plan plan, const SizeValues& sizes, std::size_t longest_joint);

}  // namespace anybatch
