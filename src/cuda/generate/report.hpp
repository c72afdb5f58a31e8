#pragma once

#include "cuda/generate/recipe.hpp"

namespace anybatch::cuda {

/// The outputs that a failed sample has filled with NaN, if nobody waits for it. None if it cannot be marked so.
std::vector<int> outputs_to_spoil(const Plan& plan);

/// The kernel that ends a plan with checks. Its launch needs `send_report_to` as well.
Variant report_kernel(const Setting& setting);
/// `words` is pinned memory on the host: a word for each sample if the run is awaited, and else one for all.
void send_report_to(Launch& launch, Address words, bool is_awaited);

}  // namespace anybatch::cuda
