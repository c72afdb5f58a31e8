#pragma once

#include <functional>
#include <memory>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "graph/ops.hpp"

namespace anybatch {

/// The result of one core operator for one sample. A cheap handle: it keeps alive all that it is computed from.
class Value {
 public:
  Value() = default;
  /// Checks the operands and folds nothing; `apply` in builder/build.hpp does both.
  Value(Op op, std::vector<Value> operands);

  explicit operator bool() const { return node_ != nullptr; }
  bool operator==(const Value&) const = default;

  const Op& op() const;
  template <class T>
  const T* as() const {
    return std::get_if<T>(&op());
  }
  bool is(ScalarOp function) const;
  bool is_constant() const { return as<op::Constant>() != nullptr; }
  /// The tensor of a constant, else null. A lazy one is made, and stays in memory.
  const Tensor* constant() const;
  /// Null unless it is a lazy constant.
  std::shared_ptr<const LazyTensor> lazy() const;

  const std::vector<Value>& operands() const;
  const Value& operand(std::size_t i) const { return operands().at(i); }

  const Type& type() const;
  DType dtype() const { return type().dtype; }
  const Sizes& shape() const { return type().shape; }
  int rank() const { return static_cast<int>(shape().size()); }
  /// A negative axis counts from the end.
  Size dim(int axis) const { return shape().at(axis < 0 ? axis + rank() : axis); }
  Size size() const { return element_count(shape()); }

  /// The ONNX tensor whose numbers this value holds (perhaps in another layout). Empty for an intermediate value.
  const std::string& name() const;
  /// The ONNX node that this value is a part of.
  const std::string& origin() const;
  /// Sets `name` on this value, and `origin` on it and on its transitive operands, wherever none is set yet. A view of
  /// a whole value passes the name on to it. Constants take neither, since plans and threads share them.
  void label(const std::string& name, const std::string& origin) const;

  /// Increases with each value made, so sorting by it gives a topological order.
  std::uint64_t serial() const;

 private:
  struct Node;
  std::shared_ptr<Node> node_;
};

struct ValueHash {
  std::size_t operator()(const Value& value) const { return value.serial(); }
};
template <class T>
using ValueMap = std::unordered_map<Value, T, ValueHash>;
using ValueSet = std::unordered_set<Value, ValueHash>;

/// What is computed for one sample. No operator can see the batch.
struct Graph {
  std::vector<Value> inputs;
  std::vector<Value> outputs;
};

/// Whether `value` is its operand's elements in their order, under another shape.
bool is_reshape(const Value& value);
/// The value that `value` is a reshape of, else itself.
const Value& without_reshapes(const Value& value);
bool is_product(const Value& value);

/// The inputs and all that the outputs need, each after its operands.
std::vector<Value> topological_order(const Graph& graph);

/// The values that read each value, each listed once. Every value of the graph has an entry.
ValueMap<std::vector<Value>> users_of(const Graph& graph);

/// A graph in which each value other than an input is replaced by `replace(old value, its operands' replacements)`.
/// Replacements inherit the old labels.
Graph rewrite(const Graph& graph, const std::function<Value(const Value&, std::vector<Value>)>& replace);

/// One line for each value.
std::string to_string(const Graph& graph);
std::string to_string(const Type& type);

}  // namespace anybatch
