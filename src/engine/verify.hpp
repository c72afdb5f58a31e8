#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "anybatch/engine.hpp"
#include "quant/accuracy.hpp"

namespace anybatch::engine {

struct Comparison {
  std::string tensor;
  quant::Agreement agreement;
};

struct Verification {
  std::int64_t samples = 0;
  bool batch_rule_holds = true;
  std::vector<Comparison> outputs;  ///< With FP32.
  /// With FP32, in running order, on the first samples. Only their cosines count: an 8-bit tensor is taken unscaled.
  std::vector<Comparison> layers;
  std::vector<Comparison> expected;  ///< With another runtime's outputs.
  /// The first tensor that holds NaN or Inf, if an output does.
  std::string first_non_finite;
  /// Why the engine should not be trusted. Empty if it passed.
  std::vector<std::string> failures;
};

/// Checks an engine on `samples`, or on made-up ones if there are none. `expect` is empty, or an .npz of the outputs
/// that another runtime gave for them.
Verification verify(const Engine& engine, const Samples& samples, const std::filesystem::path& expect,
                    const Listener& listener);

}  // namespace anybatch::engine
