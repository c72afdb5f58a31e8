#pragma once

#include "cuda/generate/candidates.hpp"

namespace anybatch::cuda {

/// The outputs that are filled with NaN for a sample that fails a check in a run that is not awaited. Empty if the plan
/// has no float outputs, or too many.
std::vector<int> outputs_to_spoil(const Plan& plan);

/// The kernel that ends a plan with checks. Its launch needs `send_report_to` as well.
Variant report_kernel(const Setting& setting);
/// `words` is pinned memory on the host: a word for each sample if the run is awaited, and else one for all.
void send_report_to(Launch& launch, Address words, bool is_awaited);

}  // namespace anybatch::cuda
