#pragma once

#include <memory>
#include <string>

#include "plan/backend.hpp"

namespace anybatch::engine {

/// The back end that the `device` option names. For "auto", `listener` hears which it is and why.
std::unique_ptr<Backend> open_device(const std::string& device, const BackendSettings& settings,
                                     const Listener& listener);

}  // namespace anybatch::engine
