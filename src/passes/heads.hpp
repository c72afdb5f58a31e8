#pragma once

#include "graph/graph.hpp"

namespace anybatch {

/// The matrix product from which `value` is computed in a few elementwise steps, as an attention's weights are from its
/// scores. Null if there is none.
Value product_behind(const Value& value);

}  // namespace anybatch
