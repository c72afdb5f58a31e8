#pragma once

#include <span>
#include <vector>

#include "graph/ops.hpp"

namespace anybatch {

/// op::Nms for one image, without the padding.
std::vector<int64_t> nms_survivors(const op::Nms& op, std::span<const float> boxes, std::span<const float> scores,
                                   std::span<const float> ceilings);

}  // namespace anybatch
