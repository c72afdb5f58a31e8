#pragma once

#include "onnx/extents/extents.hpp"
#include "onnx/node_context.hpp"
#include "onnx/ops/sampling.hpp"
#include "onnx/stages.hpp"

namespace anybatch::onnx {

/// Whether it, or a node in its bodies, has convolutions or matrix products.
bool multiplies(const Node& node);

/// Pooled regions. A feature pyramid pools each level's own and scatters them into one tensor, which is then one
/// pooling.
struct Pooled {
  RegionPooling pooling;
  Value is_pooled;  ///< For each row, or null if all are.
  Value rest;       ///< What the other rows are taken from.
};

/// Lowers the nodes of one stage so that sizes which depend on the data stay on the device. A node that reads no
/// extent, and needs no value, is lowered as ever. Any other goes by its entry in rules/table.cpp.
///
/// A tensor with extents lies in its slot as a *handle*, a view that only this class can see through.
class Carrier {
 public:
  /// In a loop's body, lowering both branches of an If is worth it even if they have products.
  explicit Carrier(bool is_in_body) : is_in_body_(is_in_body) {}

  bool is_in_body() const { return is_in_body_; }
  /// Throws NeedsValue if the node must run on the host.
  Operands lower(const NodeContext& node);

  Extents& extents() { return extents_; }
  /// By the tensors that they are.
  ValueMap<Pooled>& pooled() { return pooled_; }
  Counted counted(const Value& tensor) const;
  /// Throws NeedsValue if x is too large, unless one as large has been weighed, and found worth its memory.
  Value handle(const Counted& x, bool is_weighed = false);
  bool has_extents(const Operand& operand) const;

  /// Replaces the handles among the stage's outputs by packed tensors, and adds the counts that they are to be cut to.
  /// False if they are too large to be worth it.
  bool finish(Stage& stage);
  /// Whether the finished graph would cost a CPU little more than host steps, even if no row were live.
  bool is_cheap(const Graph& graph) const;

 private:
  Operands carried(const NodeContext& node);

  bool is_in_body_;
  Extents extents_;
  std::unordered_set<std::string_view> ruled_;  ///< The nodes that went by a rule.
  ValueMap<Counted> handles_;
  ValueMap<Pooled> pooled_;
  Size largest_weighed_ = 0;
  bool is_suspended_ = false;  ///< Within the bodies of a node that is lowered as ever.
};

}  // namespace anybatch::onnx
