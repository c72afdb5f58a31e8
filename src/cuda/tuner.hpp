#pragma once

#include "cuda/program.hpp"

namespace anybatch::cuda {

/// Fills in the choices of each step: for each batch to tune for, the fastest variant of its recipe. Since a recipe's
/// variants give the same bits, tuning changes nothing but the speed.
void choose_variants(Program& program, const std::vector<Recipe>& recipes, bool sizes_vary, Resources& resources,
                     const Listener& listener);

}  // namespace anybatch::cuda
