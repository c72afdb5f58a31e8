#pragma once

#include "batching/batch_rule.hpp"

// The fallback where tracing the batch axis fails: the unchanged model is run on synthetic samples. That is done in
// FP32 on the CPU, so that every engine of the model gets the same verdict.
namespace anybatch::engine {

struct Finding {
  enum class Outcome : std::uint8_t { apart, untold, mixed };

  Outcome outcome = Outcome::untold;
  std::string mixed_output;
  std::map<std::string, int> axes;  ///< The batch axis of each output that has one.
  bool shares_scale = false;
};

/// A tensor on the host for each input, with one row where the input has rows.
using ProbeSample = std::vector<Tensor>;

/// Compares a batch of each size in `counts` with its samples run alone. The `real` samples are used if the model
/// rejects synthetic ones. A size that the model rejects does not count as mixing.
Finding probe_free_axis(const onnx::Model& model, const BatchRule& rule, const Signature& call,
                        std::span<const int64_t> counts, std::span<const ProbeSample> real);

/// The rows are independent only if a sample gives the same bits in any row and beside any other samples.
Finding probe_fixed_axis(const onnx::Model& model, const BatchRule& rule, const Signature& call);

}  // namespace anybatch::engine
