#pragma once

#include "graph/graph.hpp"
#include "plan/target.hpp"

// What passes may ask of weights without keeping lazy ones in memory.
namespace anybatch {

/// Whether a convolution's weights are held as BlockCodes.
bool is_coded(const Value& weights);

/// Whether the back end makes a convolution's weights itself, to pack them.
bool stays_lazy(const Value& conv, const Target& target);

/// Of an f32 constant. For a coded one, the largest that its codes could give.
float largest_magnitude(const Value& weights);

}  // namespace anybatch
