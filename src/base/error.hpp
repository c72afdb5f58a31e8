#pragma once

#include <fmt/core.h>

#include <string_view>

#include "anybatch/error.hpp"

namespace anybatch {

/// Throws an internal error unless `holds`. For what our own code guarantees, never for checking a user's input.
void ensure(bool holds, std::string_view invariant);

}  // namespace anybatch
