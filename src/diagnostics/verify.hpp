#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "anybatch/engine.hpp"
#include "calibration/statistics/accuracy.hpp"
#include "calibration/statistics/fidelity.hpp"
#include "calibration/statistics/statistics.hpp"

namespace anybatch::engine {

struct Comparison {
  std::string tensor;
  quant::Agreement agreement;
  std::optional<quant::Fidelity> fidelity;  ///< For an output of floats, against FP32.
};

/// The magnitudes that a tensor takes in FP32, and the one at which INT8 saturates it.
struct Distribution {
  std::string tensor;
  quant::Histogram histogram;
  std::optional<float> limit;
};

struct Verification {
  std::int64_t samples = 0;
  bool batch_rule_holds = true;
  std::vector<Comparison> outputs;  ///< Compared with FP32.
  /// Compared with FP32 on the first samples, in execution order. Only the cosines are valid, since 8-bit tensors are
  /// not rescaled.
  std::vector<Comparison> layers;
  std::vector<Comparison> expected;  ///< Compared with another runtime's outputs.
  /// For the tensors that INT8 may quantize, in execution order.
  std::vector<Distribution> distributions;
  /// The first tensor that holds NaN or Inf, if an output does.
  std::string first_non_finite;
  /// Why the engine should not be trusted. Empty if it passed.
  std::vector<std::string> failures;
};

struct Extras {
  /// Empty, or an .npz of the outputs that another runtime gave for the samples.
  std::filesystem::path expect;
  bool distributions = false;
};

/// Checks an engine on `samples`, or on made-up ones if there are none.
Verification verify(const Engine& engine, const Samples& samples, const Extras& extras, const Listener& listener);

}  // namespace anybatch::engine
