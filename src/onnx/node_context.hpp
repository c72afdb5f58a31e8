#pragma once

#include <initializer_list>

#include "builder/build.hpp"
#include "graph/lazy_tensor.hpp"
#include "onnx/operators.hpp"
#include "onnx/refusals.hpp"

namespace anybatch::onnx {

/// Thrown by a lowering that needs the value of a tensor that is not constant. It is not a failure: the node is
/// deferred to a host step, where every tensor is constant.
struct NeedsValue : std::exception {
  explicit NeedsValue(std::vector<Type> types = {}) : outputs(std::move(types)) {}

  std::vector<Type> outputs;  ///< The types of the node's outputs, if they are known all the same.
};

/// Lowers nodes into the slots of one LinkedModel. Where the operands are constant, lowering a node evaluates it.
class Frame {
 public:
  /// Lowers each node in place of its operator, which it may call on.
  using Lowering = std::function<Operands(const NodeContext&)>;

  explicit Frame(const LinkedModel& linked, Lowering lowering = {})
      : linked_(linked), lowering_(std::move(lowering)), slots_(linked.slots.size()), changed_at_(slots_.size()) {}

  const LinkedModel& linked() const { return linked_; }
  Operand& operator[](Slot slot) { return slots_.at(slot); }

  /// Errors name the node.
  void run(const Node& node);
  /// `trip` counts the earlier runs of this body by its node.
  Operands run(const Block& body, const Operands& arguments, int64_t trip);
  /// About how many multiply-adds a heavy node takes, and 0 for any other.
  double work_of(const Node& node);

 private:
  Operands results_of(const Node& node);
  void assign(Slot slot, Operand operand);
  /// Runs a node of a body, unless nothing that it reads has changed since an earlier trip.
  void refresh(const Node& node);

  const LinkedModel& linked_;
  Lowering lowering_;
  Operands slots_;
  int64_t clock_ = 0;
  std::vector<int64_t> changed_at_;
  std::unordered_map<const Node*, int64_t> ran_at_;
  int64_t trips_ = 0;
  bool repeating_ = false;  ///< In a loop's later trips, whose values stay unnamed to keep names unique.
};

/// A node with its operands, as a lowering function sees it. Whatever is missing or of the wrong kind is refused.
class NodeContext {
 public:
  /// `owner` is the model's node, if `node` is only a step in lowering that.
  NodeContext(const Node& node, Operands inputs, Frame& frame, const Node* owner = nullptr)
      : node_(node), owner_(owner != nullptr ? *owner : node), inputs_(std::move(inputs)), frame_(frame) {}

  const Node& node() const { return node_; }
  const LinkOptions& options() const { return frame_.linked().options; }
  int opset() const { return node_.opset; }
  int input_count() const { return static_cast<int>(inputs_.size()); }
  int output_count() const { return static_cast<int>(node_.outputs.size()); }
  bool wants_output(int i) const { return i < output_count() && node_.outputs[i] != no_slot; }

  bool has_input(int i) const { return i < input_count() && (inputs_[i].tensor || inputs_[i].sequence); }
  const Operand& operand(int i) const;
  const Operands& operands() const { return inputs_; }
  /// What one of the node's `reads` holds.
  const Operand& read(Slot slot) const { return frame_[slot]; }
  /// Empty if it is left out.
  Operand optional(int i) const { return has_input(i) ? inputs_[i] : Operand(); }
  const Value& input(int i) const;
  const Value& input_of_rank(int i, int rank) const;
  /// An input of one element, at rank 0.
  Value scalar_input(int i) const;
  /// The tensors from `first` on.
  std::vector<Value> inputs(int first = 0) const;
  const std::vector<Value>& sequence(int i) const;

  // The values of inputs. These throw NeedsValue unless the input is constant.
  std::vector<int64_t> known_integers(int i) const;
  /// The same, but free sizes stay free.
  Sizes known_sizes(int i) const;
  Size known_size(int i) const;
  std::vector<double> known_reals(int i) const;
  int64_t known_integer(int i) const;
  double known_real(int i) const;
  /// Throws NeedsValue, with the outputs' types if they are given, unless every input is constant.
  void need_all_values(std::vector<Type> outputs = {}) const;

  // Attributes. One with no fallback is required.
  bool has(std::string_view name) const { return node_.attributes.contains(name); }
  /// Empty if it is missing.
  AttributeValue attribute(std::string_view name) const;
  int64_t integer(std::string_view name, std::optional<int64_t> fallback = {}) const;
  /// An integer from 1 to 2^31, which is safe to divide and multiply by.
  int64_t count(std::string_view name, std::optional<int64_t> fallback = {}) const;
  bool flag(std::string_view name, bool fallback = false) const { return integer(name, fallback ? 1 : 0) != 0; }
  double real(std::string_view name, std::optional<float> fallback = {}) const;
  std::string text(std::string_view name, std::optional<std::string_view> fallback = {}) const;
  /// One of `choices`, of which the first is the default.
  std::string_view choice(std::string_view name, std::initializer_list<std::string_view> choices) const;
  std::vector<int64_t> integers(std::string_view name, std::vector<int64_t> fallback = {}) const;
  std::vector<double> reals(std::string_view name) const;
  std::vector<std::string> texts(std::string_view name) const;
  Tensor tensor(std::string_view name) const;
  /// The attribute "axis", made non-negative.
  int axis(int rank, std::optional<int64_t> fallback = {}) const;
  /// What is an attribute in early opsets and input `i` in later ones. Empty if there is neither.
  Sizes integers_or_input(std::string_view name, int i) const;

  const Block& body(std::string_view name) const;
  Operands run(const Block& body, const Operands& arguments, int64_t trip = 0) const {
    return frame_.run(body, arguments, trip);
  }

  /// What the node's operator gives for these inputs.
  Operands lowered_with(Operands inputs) const;
  /// Attributes to set, or to take away where the value is empty.
  using Changes = std::vector<std::pair<std::string, AttributeValue>>;
  /// What the standard operator `type` gives for these inputs, and this node's attributes with `changes` made.
  Operands all_as(std::string_view type, Operands inputs, const Changes& changes = {}, int opset = latest_opset) const;
  /// Its first result.
  Value as(std::string_view type, Operands inputs, const Changes& changes = {}, int opset = latest_opset) const {
    return all_as(type, std::move(inputs), changes, opset).front().tensor;
  }

  /// The result of `prepare`, which depends on the inputs `sources` and the attributes. If those inputs are the model's
  /// constants, it is cached across lowerings. `part` tells apart several uses in one node.
  Value prepared(std::initializer_list<int> sources, const std::function<Value()>& prepare, int part = 0) const;
  /// The same for a node's one tensor of weights, as a lazy constant if it can be. `make` must own all that it reads.
  Value lazily(std::initializer_list<int> sources, const Type& type, std::function<Value()> make,
               std::optional<StoredCodes> stored = {}) const;
  /// Whether the model is so large that a second copy of its weights matters more than folding scales into them.
  bool is_large() const { return frame_.linked().files.size() >= large_file; }

 private:
  bool are_fixed(std::initializer_list<int> sources) const;
  template <class T>
  const T* find(std::string_view name, bool required) const;

  const Node& node_;
  const Node& owner_;
  Operands inputs_;
  Frame& frame_;
};

/// A negative axis counts from the end.
int checked_axis(int64_t axis, int rank);
/// Also refuses an axis that is given twice.
Axes checked_axes(const std::vector<int64_t>& axes, int rank);

// These throw NeedsValue unless the value is constant.
const Tensor& known(const Value& value);
std::vector<int64_t> known_integers(const Value& value);
std::vector<double> known_reals(const Value& value);
bool known_truth(const Value& value);

}  // namespace anybatch::onnx
