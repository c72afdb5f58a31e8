#pragma once

#include "engine/batch_rule.hpp"
#include "engine/engine_file.hpp"

namespace anybatch::engine {

/// Settles a blueprint's recipe, from its options and from what `calib` holds or shows, and reports on that in it.
/// Refuses options that would give a poor engine unnoticed.
void choose_recipe(Blueprint& blueprint, const BatchRule& rule, const Samples& calib, const Listener& listener);

}  // namespace anybatch::engine
