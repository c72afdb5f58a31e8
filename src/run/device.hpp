#pragma once

#include <memory>
#include <string>

#include "onnx/stages.hpp"
#include "plan/backend.hpp"

namespace anybatch::engine {

/// The back end that the `device` option names. For "auto", `listener` hears which it is and why.
std::unique_ptr<Backend> open_device(const std::string& device, const BackendSettings& settings,
                                     const Listener& listener);

/// A GPU keeps sizes that depend on the data. The CPU has no copies to save, so it keeps them only where dead rows
/// cost little. ANYBATCH_COUNTING, as `host` or `device`, overrides both.
onnx::Counting counting_for(bool is_gpu);

}  // namespace anybatch::engine
