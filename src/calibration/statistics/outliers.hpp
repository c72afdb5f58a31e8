#pragma once

#include <optional>

#include "base/shape.hpp"

namespace anybatch::quant {

/// Whether more than 1% of a sample's values are finite and outside [lowest, highest]. The sample is the one at
/// `index` along `axis` of a tensor on the host, or without an axis all of it.
bool lies_beyond(float lowest, float highest, const TensorView& tensor, std::optional<int> axis, int64_t index);

}  // namespace anybatch::quant
