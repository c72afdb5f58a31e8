#pragma once

#include <memory>

#include "plan/backend.hpp"

namespace anybatch::cpu {

std::unique_ptr<Backend> make_backend(const BackendSettings& settings);

}  // namespace anybatch::cpu
