#pragma once

#include "cpu/routines/routine.hpp"

namespace anybatch::cpu {

std::unique_ptr<Routine> make_recurrence(const Plan& plan, const kernel::Ordered& work, LayerWeights& store);

}  // namespace anybatch::cpu
