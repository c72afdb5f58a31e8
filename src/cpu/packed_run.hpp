#pragma once

#include "cpu/executable.hpp"

namespace anybatch::cpu {

/// Runs samples of unlike sizes, whose executables are of one family.
void run_packed(std::span<const Family::Member> members, Resources& resources);

}  // namespace anybatch::cpu
