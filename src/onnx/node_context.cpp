#include "onnx/node_context.hpp"

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "base/system/mapped_file.hpp"
#include "builder/lazy_constants.hpp"
#include "builder/size_arithmetic.hpp"
#include "onnx/limits.hpp"
#include "onnx/ops/control.hpp"

namespace anybatch::onnx {
namespace {

/// The part of the weight cache that holds a node's own outputs.
constexpr int whole_node = -1;
constexpr int64_t least_released = 1 << 18;

/// Runs `work`, and puts the node's name on its errors.
template <class Work>
auto within_node(const Node& node, const Work& work) {
  const auto place = [&] { return fmt::format("node '{}' ({})", node.name, node.type); };
  try {
    return work();
  } catch (const Error& error) {
    throw error.within(place());
  } catch (const std::out_of_range&) {  // Lowerings index shapes and lists with at(), and leave the check to this.
    throw invalid("an operand has too low a rank, or a list is too short").within(place());
  } catch (const std::bad_alloc&) {
    throw Error(ErrorKind::out_of_memory, "there is not enough memory for its operands and result").within(place());
  }
}

Operands inputs_of(const Node& node, Frame& frame) {
  Operands inputs;
  inputs.reserve(node.inputs.size());
  for (const Slot slot : node.inputs) inputs.push_back(slot == no_slot ? Operand() : frame[slot]);
  return inputs;
}

/// Compares the elements only of small constants, such as a loop's indices.
bool plainly_equal(const Operand& a, const Operand& b) {
  if (!a.tensor || !b.tensor || a.quantized != b.quantized || a.tensor.dtype() != b.tensor.dtype()) return false;
  if (a.tensor.lazy() || b.tensor.lazy()) return a.tensor == b.tensor;
  const Tensor* x = a.tensor.constant();
  const Tensor* y = b.tensor.constant();
  return a.tensor == b.tensor || (x != nullptr && y != nullptr && x->shape() == y->shape() &&
                                  x->size() <= max_decider_size && std::ranges::equal(x->bytes(), y->bytes()));
}

Sizes sizes_of(const Value& value) {
  const std::optional<Sizes> free = value.constant() == nullptr ? sizes_in(value) : std::nullopt;
  return free ? *free : Sizes(known_integers(value));
}

/// As a constant if it holds free sizes, which that pins.
Value pinned(const Value& value) {
  const std::optional<Sizes> free = value.constant() == nullptr ? sizes_in(value) : std::nullopt;
  return free ? integers(Shape(*free)) : value;
}

void cast_all(Operands& operands, DType from, DType to) {
  for (Operand& operand : operands) {
    if (operand.tensor && operand.tensor.dtype() == from) operand = cast(operand.tensor, to);
  }
}

Operands lowered(const Node& node, Operands inputs, Frame& frame, const Node& owner) {
  const DType dtype = !inputs.empty() && inputs[0].tensor ? inputs[0].tensor.dtype() : DType::f32;
  const bool widen = is_half(dtype) && node.op->is(Trait::in_f32);
  if (widen) cast_all(inputs, dtype, DType::f32);
  const NodeContext context(node, std::move(inputs), frame, &owner);
  const auto* one = std::get_if<Operator::OneResult>(&node.op->lower);
  Operands results =
      one != nullptr ? Operands{(*one)(context)} : std::get<Operator::ManyResults>(node.op->lower)(context);
  if (widen) cast_all(results, DType::f32, dtype);
  return results;
}

}  // namespace

Operands Frame::results_of(const Node& node) {
  Operands results = lowering_ ? lowering_(NodeContext(node, inputs_of(node, *this), *this))
                               : lowered(node, inputs_of(node, *this), *this, node);
  for (const Slot slot : node.reads) {
    // Weights that were rearranged are not read again. A loop's would only be faulted back in on each trip.
    const Value& x = slots_[slot].tensor;
    const Tensor* weights = !repeating_ && x && !x.lazy() ? x.constant() : nullptr;
    if (weights != nullptr && weights->size() >= least_released) MappedFile::release(weights->bytes());
  }
  for (int i = 0; i < std::ssize(node.outputs); ++i) {
    if (node.outputs[i] == no_slot) continue;
    if (i >= std::ssize(results)) throw unsupported("output {} is not supported", i);
    if (results[i].tensor && results[i].tensor.rank() > max_rank) {
      throw unsupported("its result passes the limit of {} axes", max_rank);
    }
  }
  return results;
}

void Frame::run(const Node& node) {
  const bool fixed = std::ranges::all_of(node.reads, [&](Slot slot) { return linked_.slots[slot].fixed; });
  Operands results = within_node(node, [&] {
    if (!fixed || !linked_.cache) return results_of(node);
    return linked_.cache->get(node, whole_node, [&] { return results_of(node); });
  });
  for (std::size_t i = 0; i < node.outputs.size(); ++i) {
    const Slot slot = node.outputs[i];
    if (slot == no_slot) continue;
    if (results[i].tensor) results[i].tensor.label(repeating_ ? "" : linked_.slots[slot].name, node.name);
    if (results[i].sequence) {
      for (const Value& element : *results[i].sequence) element.label("", node.name);
    }
    assign(slot, std::move(results[i]));
  }
}

void Frame::assign(Slot slot, Operand operand) {
  if (!plainly_equal(slots_[slot], operand)) changed_at_[slot] = ++clock_;
  slots_[slot] = std::move(operand);
}

void Frame::refresh(const Node& node) {
  const auto ran = ran_at_.find(&node);
  // What another lowering makes of a node may depend on more than the node reads.
  if (!lowering_ && ran != ran_at_.end() &&
      std::ranges::all_of(node.reads, [&](Slot slot) { return changed_at_[slot] <= ran->second; }))
    return;
  run(node);
  ran_at_[&node] = clock_;
}

Operands Frame::run(const Block& body, const Operands& arguments, int64_t trip) {
  if (trip > 0 && ++trips_ >= max_trips) throw too_many_trips();
  if (arguments.size() != body.inputs.size()) {
    throw invalid("its body takes {} inputs, but is given {}", body.inputs.size(), arguments.size());
  }
  for (std::size_t i = 0; i < arguments.size(); ++i) assign(body.inputs[i], arguments[i]);
  const bool was_repeating = std::exchange(repeating_, repeating_ || trip > 0);
  try {
    for (const Node& node : body.nodes) refresh(node);
  } catch (NeedsValue& need) {
    repeating_ = was_repeating;
    need.outputs.clear();  // They are those of the inner node.
    throw;
  }
  repeating_ = was_repeating;
  Operands results;
  for (const Slot slot : body.outputs) results.push_back(slots_[slot]);
  return results;
}

double Frame::work_of(const Node& node) {
  if (node.op->work == nullptr) return 0;
  return within_node(node, [&] { return node.op->work(NodeContext(node, inputs_of(node, *this), *this)); });
}

const Operand& NodeContext::operand(int i) const {
  if (i >= input_count()) throw invalid("input {} is missing", i);
  return inputs_[i];
}

const Value& NodeContext::input(int i) const {
  if (!operand(i).tensor) throw invalid("input {} is {}", i, has_input(i) ? "a sequence, not a tensor" : "missing");
  return inputs_[i].tensor;
}

const Value& NodeContext::input_of_rank(int i, int rank) const {
  const Value& x = input(i);
  if (x.rank() != rank) throw invalid("input {} has shape {}, but must have {} axes", i, to_string(x.shape()), rank);
  return x;
}

Value NodeContext::scalar_input(int i) const {
  const Value& x = input(i);
  if (x.size() != 1) throw invalid("input {} has shape {}, but must be one number", i, to_string(x.shape()));
  return reshape(x, {});
}

std::vector<Value> NodeContext::inputs(int first) const {
  std::vector<Value> values{input(first)};
  for (int i = first + 1; i < input_count(); ++i) values.push_back(input(i));
  return values;
}

const std::vector<Value>& NodeContext::sequence(int i) const {
  if (!operand(i).sequence) throw invalid("input {} is not a sequence", i);
  return *inputs_[i].sequence;
}

std::vector<int64_t> NodeContext::known_integers(int i) const { return onnx::known_integers(input(i)); }
Size NodeContext::known_size(int i) const { return sizes_of(scalar_input(i)).front(); }
Sizes NodeContext::known_sizes(int i) const { return sizes_of(input(i)); }
std::vector<double> NodeContext::known_reals(int i) const { return onnx::known_reals(input(i)); }
int64_t NodeContext::known_integer(int i) const { return onnx::known_integers(scalar_input(i)).front(); }
double NodeContext::known_real(int i) const { return onnx::known_reals(scalar_input(i)).front(); }

void NodeContext::need_all_values(std::vector<Type> outputs) const {
  const auto varies = [](const Operand& input) { return input.tensor && !input.tensor.is_constant(); };
  if (std::ranges::any_of(inputs_, varies)) throw NeedsValue(std::move(outputs));
}

template <class T>
const T* NodeContext::find(std::string_view name, bool required) const {
  const auto found = node_.attributes.find(name);
  if (found == node_.attributes.end()) {
    if (required) throw invalid("the attribute '{}' is missing", name);
    return nullptr;
  }
  const T* value = std::get_if<T>(&found->second->value);
  if (value == nullptr) throw invalid("the attribute '{}' has the wrong type", name);
  return value;
}

AttributeValue NodeContext::attribute(std::string_view name) const {
  return has(name) ? node_.attributes.find(name)->second->value : AttributeValue();
}

int64_t NodeContext::integer(std::string_view name, std::optional<int64_t> fallback) const {
  // The scripts that add plugin nodes to YOLO models write the background class as a list of one.
  const auto* list =
      has(name) ? std::get_if<std::vector<int64_t>>(&node_.attributes.find(name)->second->value) : nullptr;
  if (list != nullptr && list->size() == 1) return list->front();
  const auto* value = find<int64_t>(name, !fallback);
  return value != nullptr ? *value : fallback.value_or(0);
}

int64_t NodeContext::count(std::string_view name, std::optional<int64_t> fallback) const {
  const int64_t value = integer(name, fallback);
  if (value < 1 || value > INT32_MAX) throw invalid("the attribute '{}' is {}, which is out of range", name, value);
  return value;
}

double NodeContext::real(std::string_view name, std::optional<float> fallback) const {
  // Scripts that add plugin nodes write a threshold of 0 or 1 as an integer.
  const auto* whole = has(name) ? std::get_if<int64_t>(&node_.attributes.find(name)->second->value) : nullptr;
  if (whole != nullptr) return static_cast<double>(*whole);
  const auto* value = find<float>(name, !fallback);
  return value != nullptr ? *value : fallback.value_or(0);
}

std::string NodeContext::text(std::string_view name, std::optional<std::string_view> fallback) const {
  const auto* value = find<std::string>(name, !fallback);
  return value != nullptr ? *value : std::string(fallback.value_or(""));
}

std::string_view NodeContext::choice(std::string_view name, std::initializer_list<std::string_view> choices) const {
  const std::string given = text(name, *choices.begin());
  const auto* found = std::ranges::find(choices, given);
  if (found == choices.end()) throw unsupported("{}='{}' is not supported", name, given);
  return *found;
}

std::vector<int64_t> NodeContext::integers(std::string_view name, std::vector<int64_t> fallback) const {
  if (const auto* values = find<std::vector<int64_t>>(name, false)) return *values;
  return fallback;
}

std::vector<double> NodeContext::reals(std::string_view name) const {
  const auto* values = find<std::vector<float>>(name, false);
  return values != nullptr ? std::vector<double>(values->begin(), values->end()) : std::vector<double>();
}

std::vector<std::string> NodeContext::texts(std::string_view name) const {
  const auto* values = find<std::vector<std::string>>(name, false);
  return values != nullptr ? *values : std::vector<std::string>();
}

Tensor NodeContext::tensor(std::string_view name) const { return find<TensorProto>(name, true)->load(); }

int NodeContext::axis(int rank, std::optional<int64_t> fallback) const {
  return checked_axis(integer("axis", fallback), rank);
}

Sizes NodeContext::integers_or_input(std::string_view name, int i) const {
  return has_input(i) ? known_sizes(i) : Sizes(integers(name));
}

const Block& NodeContext::body(std::string_view name) const {
  const auto found = node_.bodies.find(name);
  if (found == node_.bodies.end()) throw invalid("the subgraph '{}' is missing", name);
  return *found->second;
}

Operands NodeContext::lowered_with(Operands inputs) const { return lowered(node_, std::move(inputs), frame_, owner_); }

Operands NodeContext::all_as(std::string_view type, Operands inputs, const Changes& changes, int opset) const {
  Node step{node_.name, std::string(type), find_operator("", type, opset), opset, node_.attributes};
  ensure(step.op != nullptr, "a lowering names an operator that exists");
  step.outputs = node_.outputs;
  for (const Operand& input : inputs) {
    const auto own = std::ranges::find(inputs_, input.tensor, &Operand::tensor);
    step.inputs.push_back(own != inputs_.end() ? node_.inputs[own - inputs_.begin()] : no_slot);
  }
  for (const auto& [name, value] : changes) {
    step.attributes.erase(name);
    if (value.index() != 0) step.attributes[name] = std::make_shared<const AttributeProto>(AttributeProto{value});
  }
  return lowered(step, std::move(inputs), frame_, owner_);
}

bool NodeContext::are_fixed(std::initializer_list<int> sources) const {
  return std::ranges::all_of(sources, [&](int i) {
    return !has_input(i) || (node_.inputs[i] != no_slot && frame_.linked().slots[node_.inputs[i]].fixed);
  });
}

Value NodeContext::lazily(std::initializer_list<int> sources, const Type& type, std::function<Value()> make,
                          std::optional<StoredCodes> stored) const {
  const auto is_known = [&](int i) { return !has_input(i) || input(i).is_constant(); };
  if (!are_fixed(sources) || !std::ranges::all_of(sources, is_known) || element_count(type.shape) == 0) return make();
  return prepared(sources, [&]() -> Value {
    const Value source = input(*sources.begin());
    const auto make_tensor = [make = std::move(make), source] {
      const Tensor made = known(make());
      // Its source has then been read too, and a mapped one need not stay in memory either.
      return Tensor(made, {nullptr, [made, source](const void*) {
                             if (!source.lazy()) MappedFile::release(source.constant()->bytes());
                           }});
    };
    const std::string name = fmt::format("{} of slot {}", owner_.name, node_.inputs[*sources.begin()]);
    return lazy_constant(type, {name, make_tensor, std::move(stored)});
  });
}

Value NodeContext::prepared(std::initializer_list<int> sources, const std::function<Value()>& prepare, int part) const {
  constexpr int parts_of_a_step = 8;
  const LinkedModel& linked = frame_.linked();
  if (!linked.cache || !are_fixed(sources)) return prepare();
  // The steps of one node are told apart by what they prepare.
  if (&owner_ != &node_) part += parts_of_a_step * (1 + node_.inputs.at(*sources.begin()));
  return linked.cache->get(owner_, part, [&] { return Operands{prepare()}; }).front().tensor;
}

int checked_axis(int64_t axis, int rank) {
  if (axis < -rank || axis >= rank) throw invalid("axis {} is out of range for a tensor of {} axes", axis, rank);
  return static_cast<int>(axis < 0 ? axis + rank : axis);
}

Axes checked_axes(const std::vector<int64_t>& axes, int rank) {
  Axes checked;
  for (const int64_t axis : axes) {
    if (std::ranges::count(checked, checked_axis(axis, rank)) > 0) throw invalid("axis {} is given twice", axis);
    checked.push_back(checked_axis(axis, rank));
  }
  return checked;
}

const Tensor& known(const Value& value) {
  if (value.constant() == nullptr) throw NeedsValue();
  return *value.constant();
}

std::vector<int64_t> known_integers(const Value& value) {
  // Every trip of a loop asks for its condition, which is not worth a cast.
  if (value.size() == 1 && !is_float(value.dtype())) return {element_of(known(pinned(value)), 0).integer};
  const Value wide = cast(pinned(value), DType::i64);
  const auto values = known(wide).values<int64_t>();
  return {values.begin(), values.end()};
}

std::vector<double> known_reals(const Value& value) {
  const Value wide = cast(pinned(value), DType::f64);
  const auto values = known(wide).values<double>();
  return {values.begin(), values.end()};
}

bool known_truth(const Value& value) {
  require(value && value.size() == 1, "a condition must be a tensor of one element");
  return known_integers(value).front() != 0;
}

}  // namespace anybatch::onnx
