#pragma once

#include <array>
#include <optional>

#include "graph/graph.hpp"

// Two 1x1 convolutions that are added, such as a residual block's last and its shortcut, equal one convolution of their
// concatenated inputs.
namespace anybatch {

/// A 1x1 convolution, with its bias, whose result goes nowhere but into one sum.
struct Term {
  Value conv;
  Value bias;
};

using Terms = std::array<Term, 2>;

/// The terms of `sum`, if they are worth joining.
std::optional<Terms> terms_of(const Value& sum, const ValueMap<std::vector<Value>>& users, const ValueSet& outputs);
/// The input of the joined convolution. `first` and `second` replace the terms' own inputs.
Value side_by_side(const Terms& terms, const Value& first, const Value& second);

}  // namespace anybatch
