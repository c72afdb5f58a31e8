#pragma once

#include <mutex>

#include "graph/graph.hpp"
#include "onnx/proto.hpp"

namespace anybatch::onnx {

/// The number of an ONNX value, unique over a model's graphs, so that a subgraph needs no scope of its own.
using Slot = int;
/// An optional input or output that is left out.
constexpr Slot no_slot = -1;

/// Real numbers as (codes - zero) * scale. `scale` and `zero` have one element, or one for each position along `axis`.
struct Quantized {
  static constexpr int per_tensor = -1;

  Value codes;
  Value scale;
  Value zero;
  int axis = per_tensor;
};

/// What a slot holds: a tensor, a sequence, or neither for an empty optional.
struct Operand {
  Operand() = default;
  // NOLINTNEXTLINE(google-explicit-constructor): nearly every operand is a plain tensor.
  Operand(Value value) : tensor(std::move(value)) {}
  static Operand sequence_of(std::vector<Value> elements);

  Value tensor;
  std::shared_ptr<const std::vector<Value>> sequence;
  /// What `tensor` was dequantized from, so that a product can use the integers instead.
  std::shared_ptr<const Quantized> quantized;
};
using Operands = std::vector<Operand>;

struct Operator;
struct Block;

struct Node {
  std::string name;  ///< Unique: generated if the model gives none, extended if it repeats one.
  std::string type;
  const Operator* op = nullptr;
  int opset = 0;
  Attributes attributes;
  std::map<std::string, std::shared_ptr<const Block>, std::less<>> bodies;
  std::vector<Slot> inputs;
  std::vector<Slot> outputs;
  /// The inputs that are given, and what the bodies read from outside themselves.
  std::vector<Slot> reads;
  std::string domain;
  OperatorCallable callable;  ///< Where the user gave one for its type.
};

/// A graph in topological order, with its initializers as Constant nodes and its functions inlined.
struct Block {
  std::vector<Slot> inputs;
  std::vector<Slot> outputs;
  std::vector<ValueInfoProto> declared_inputs;
  std::vector<ValueInfoProto> declared_outputs;
  std::vector<Node> nodes;
};

struct SlotInfo {
  std::string name;
  bool fixed = false;          ///< Computed from the model's constants alone.
  bool decides_shape = false;  ///< Its value reaches, by plain arithmetic, an operand that lowering must know.
};

/// What was computed from a model's constants alone, kept so that lowering for another size need not do it again.
class WeightCache {
 public:
  /// `part` tells apart the things that one node keeps.
  Operands get(const Node& node, int part, const std::function<Operands()>& compute);

 private:
  std::mutex mutex_;
  std::map<std::pair<const Node*, int>, Operands> entries_;
};

/// A model with its names resolved to slots and its functions inlined.
struct LinkedModel {
  Files files;
  LinkOptions options;
  bool is_random = false;
  std::vector<Declaration> inputs;
  std::vector<Declaration> outputs;
  Block main;
  std::vector<SlotInfo> slots;
  std::unordered_map<std::string, Slot> named;  ///< The values of the main graph.
  /// Null for a model with one size and no control flow, where it would only hold a second copy of the weights.
  std::unique_ptr<WeightCache> cache;
};

/// Refuses a model whose names do not resolve, and lists all the operators and attributes that are not supported.
std::shared_ptr<const LinkedModel> link(const ModelProto& model, Files files, LinkOptions options);

}  // namespace anybatch::onnx
