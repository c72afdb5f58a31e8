#pragma once

#include "batching/batch_rule.hpp"
#include "graph/axis_walk.hpp"

namespace anybatch::engine {

/// The result of tracing the batch axis through a model's first stage.
struct Followed {
  struct Output {
    std::string name;
    Trace trace;  ///< Lost for an output that comes after a host step.
    std::optional<Shape> shape;
  };
  std::vector<Output> outputs;
  Rows handed_over = Rows::common;  ///< The most mixed of the values that a host step reads.
  bool axes_meet = false;
  bool shares_scale = false;
  int64_t largest_value = 1;  ///< In elements.
  /// The first few sizes to which an axis of size 1 is broadcast, in values that are not constant.
  std::vector<int64_t> broadcast_sizes;
};

/// Lowers `call` with a batch of `count`, and traces that axis. Nothing if the model rejects that size. With a free
/// batch, an input that is fixed at one row keeps it and broadcasts, as in ONNX. `on_trial` lists the inputs whose axis
/// is only a candidate; `axes_meet` tells whether it lines up with the others'.
std::optional<Followed> follow_rows(const onnx::Model& model, const BatchRule& rule, Signature call, int64_t count,
                                    std::span<const std::size_t> on_trial = {});

/// Whether this input grows with the batch when the unchanged model runs.
bool takes_rows(const BatchRule& rule, const InputRule& input);

/// The names of the model's nodes of one type, with those in its subgraphs.
std::set<std::string> nodes_of_type(const onnx::Model& model, std::string_view type);
std::set<std::string> dynamic_quantizers(const onnx::Model& model);

}  // namespace anybatch::engine
