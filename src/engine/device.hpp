#pragma once

#include <memory>
#include <string>

#include "plan/backend.hpp"

namespace anybatch::engine {

/// The back end that the `device` option names. For "auto", `listener` hears which it is and why.
std::unique_ptr<Backend> open_device(const std::string& device, const BackendSettings& settings,
                                     const Listener& listener);

/// What devices that can share kernels have in common: "cpu", or the name of a GPU.
std::string device_kind(const Backend& backend);

}  // namespace anybatch::engine
