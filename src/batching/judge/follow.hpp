#pragma once

#include "batching/batch_rule.hpp"
#include "graph/axis_walk.hpp"

namespace anybatch::engine {

/// What becomes of a model's rows in its first stage.
struct Followed {
  struct Output {
    std::string name;
    Trace trace;  ///< Lost for an output that comes after a host step.
    std::optional<Shape> shape;
  };
  std::vector<Output> outputs;
  Rows handed_over = Rows::common;  ///< The worst of what a host step is given.
  bool axes_meet = false;
  bool shares_scale = false;
  int64_t largest_value = 1;  ///< In elements.
  /// The first few sizes to which an axis of size 1 is broadcast, in values that are not constant.
  std::vector<int64_t> broadcast_sizes;
};

/// Lowers the model with `count` rows in place of those of `call`, and walks along them. Nothing if the model does not
/// take that many. In a model with a free batch, an input that is fixed at one row keeps it, as in ONNX.
/// `on_trial` names the inputs whose axis may or may not meet that of the others.
std::optional<Followed> follow_rows(const onnx::Model& model, const BatchRule& rule, Signature call, int64_t count,
                                    std::span<const std::size_t> on_trial = {});

/// Whether the rows of a batch, as the model is written, lie in this input.
bool takes_rows(const BatchRule& rule, const InputRule& input);

/// The names of the model's nodes of one type, with those in its subgraphs.
std::set<std::string> nodes_of_type(const onnx::Model& model, std::string_view type);

}  // namespace anybatch::engine
