#pragma once

#include "graph/graph.hpp"

// What passes may ask of weights without widening those of a few bits.
namespace anybatch {

/// Whether a convolution's weights are held as BlockCodes.
bool is_coded(const Value& weights);

/// Of an f32 constant. For a coded one, the largest that its codes could give.
float largest_magnitude(const Value& weights);

}  // namespace anybatch
