#pragma once

#include "cuda/generate/candidates.hpp"

namespace anybatch::cuda {

/// The outputs that are filled with NaN for a sample that fails a check in a run that is not awaited. Empty if the plan
/// has no float outputs, or too many.
std::vector<int> outputs_to_spoil(const Plan& plan);

/// The kernel that ends a plan which checks values or indices. It reports to pinned memory on the host: a word for each
/// sample if the run is awaited, and else a double word for all, with a failed sample's number in its upper half.
Variant report_kernel(const Setting& setting);

}  // namespace anybatch::cuda
