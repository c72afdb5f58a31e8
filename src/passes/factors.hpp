#pragma once

#include <optional>
#include <vector>

#include "base/sizes/size.hpp"

namespace anybatch {

/// Splits each axis of `shape` wherever an axis of `other`, a shape of as many elements, begins: [6, 4] and [2, 12]
/// give {2, 3}, {4}. An axis of size 1 has no factors. Gives nothing if the shapes cut across each other.
std::optional<std::vector<Sizes>> factors_of(const Sizes& shape, const Sizes& other);

/// The shape that has an axis for each factor.
Sizes flattened(const std::vector<Sizes>& factors);

}  // namespace anybatch
