#pragma once

#include "cpu/executable.hpp"

namespace anybatch::cpu {

std::unique_ptr<Family> make_family(const Plan& plan, const SizeValues& sizes, std::shared_ptr<Resources> resources);

}  // namespace anybatch::cpu
