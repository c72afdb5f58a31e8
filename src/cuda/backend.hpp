#pragma once

#include <memory>

#include "plan/backend.hpp"

namespace anybatch::cuda {

/// Throws a `device` Error that says why if GPU number `ordinal` cannot be used.
std::unique_ptr<Backend> make_backend(int ordinal, BackendSettings settings);

}  // namespace anybatch::cuda
