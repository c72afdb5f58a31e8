#pragma once

#include <map>

#include "plan/plan.hpp"
#include "plan/target.hpp"

namespace anybatch {

/// For each attention that `with_attention_fused` has left as three kernels: the first of those, and the reason.
std::map<std::size_t, std::string> unfused_attentions(const Plan& plan, const Target& target);

}  // namespace anybatch
