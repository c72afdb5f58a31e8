#pragma once

#include "batching/batch_rule.hpp"

// Where the walk along an axis loses track, the model is run as it is written, on made-up samples: in FP32 on the CPU,
// so that the verdict is the same for every engine of the model.
namespace anybatch::engine {

struct Finding {
  enum class Outcome : std::uint8_t { apart, untold, mixed };

  Outcome outcome = Outcome::untold;
  std::string mixed_output;
  std::map<std::string, int> axes;  ///< Of the outputs that have one position along an axis for each row.
  bool shares_scale = false;
};

/// A tensor on the host for each input, with one row where the input has rows.
using ProbeSample = std::vector<Tensor>;

/// Compares batches of each of `counts` rows with their samples run alone. `real` samples serve if the model takes no
/// made-up ones. A count that the model does not take shows no mixing.
Finding probe_free_axis(const onnx::Model& model, const BatchRule& rule, const Signature& call,
                        std::span<const int64_t> counts, std::span<const ProbeSample> real);

/// The rows are apart only if each has the same bits in any seat and beside any neighbours.
Finding probe_fixed_axis(const onnx::Model& model, const BatchRule& rule, const Signature& call);

}  // namespace anybatch::engine
