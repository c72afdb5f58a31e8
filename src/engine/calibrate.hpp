#pragma once

#include <optional>
#include <utility>

#include "engine/batch_rule.hpp"
#include "engine/recipe.hpp"

namespace anybatch::engine {

/// The precision of each layer and the range of each 8-bit tensor, from the options and from what their `calib` holds
/// or shows; and, if there is a `calib`, the report of that. Refuses options that would give a poor engine unnoticed.
std::pair<Recipe, std::optional<CalibrationInfo>> choose_recipe(const onnx::Model& model, const BatchRule& rule,
                                                                const Options& options, const Listener& listener);

}  // namespace anybatch::engine
