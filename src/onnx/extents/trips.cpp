#include "onnx/extents/trips.hpp"

#include <algorithm>

#include "builder/functions.hpp"
#include "onnx/node_context.hpp"

namespace anybatch::onnx {
namespace {

constexpr int64_t most_elements = int64_t{1} << 28;
constexpr int64_t most_multiply_adds = int64_t{1} << 36;

template <class Vector, class T>
Vector with_first(Vector vector, T first) {
  vector.insert(vector.begin(), first);
  return vector;
}

/// One operator for all trips. Operands that differ between trips have an axis more than they had.
class Widener {
 public:
  Widener(const Value& old, std::vector<Value> operands, Size trips)
      : old_(old), operands_(std::move(operands)), trips_(trips) {}

  Value operator()(const op::Map& op) const { return apply(op, each(&Widener::aligned)); }
  Value operator()(const op::MatMul& op) const { return apply(op, each(&Widener::aligned)); }
  Value operator()(const op::Concat& op) const { return concat(each(&Widener::repeated), op.axis + 1); }
  Value operator()(const op::View& op) const {
    return apply(op::View{with_first(op.shape, trips_), with_first(op.strides, old_.operand(0).size()), op.offset},
                 operands_);
  }
  Value operator()(const op::Pad& op) const {
    return apply(op::Pad{with_first(op.before, 0), with_first(op.after, 0), op.fill}, operands_);
  }
  Value operator()(op::Reduce op) const {
    for (int& axis : op.axes) ++axis;
    return apply(op, operands_);
  }
  Value operator()(const op::Gather& op) const {
    if (!varies(1)) return gather(operands_[0], operands_[1], op.axis + 1);
    if (!varies(0)) return move_axis(gather(operands_[0], operands_[1], op.axis), op.axis, 0);
    // With the axis outermost, each trip needs no more indices than it had.
    const Size size = old_.operand(0).dim(op.axis);
    const Size count = old_.operand(1).size();
    const Value data = move_axis(operands_[0], op.axis + 1, 1);
    const Value rows = along(iota(trips_) * size, 0, 2) + reshape(operands_[1], {trips_, count});
    const Value taken = gather(reshape(data, joined({{trips_ * size}, sizes(data, 2, data.rank())})), rows, 0);
    return shaped(move_axis(taken, 1, op.axis + 1));
  }
  Value operator()(const op::Scatter& op) const {
    const Value rows = aligned(1) + along(iota(trips_) * old_.dim(0), 0, 2);
    return shaped(apply(op, {merged(0), reshape(rows, {rows.size()}), merged(2)}));
  }
  Value operator()(const op::Conv& op) const { return shaped(apply(op, {merged(0), operands_[1]})); }
  // These work on each position of their operands' first axis apart.
  Value operator()(const op::Scan& op) const { return shaped(apply(op, each(&Widener::merged))); }
  Value operator()(const op::TopK& op) const { return shaped(apply(op, each(&Widener::merged))); }
  Value operator()(const op::Nms& op) const { return shaped(apply(op, each(&Widener::merged))); }
  template <class Other>
  Value operator()(const Other& /*op*/) const {
    throw NeedsValue();
  }

 private:
  bool varies(std::size_t i) const { return operands_[i].rank() > old_.operand(i).rank(); }
  Value aligned(std::size_t i) const { return varies(i) ? operands_[i] : unsqueeze(operands_[i], 0); }
  Value repeated(std::size_t i) const { return broadcast_to(aligned(i), with_first(old_.operand(i).shape(), trips_)); }
  Value merged(std::size_t i) const {
    Sizes shape = old_.operand(i).shape();
    shape.at(0) *= trips_;
    return reshape(repeated(i), shape);
  }
  Value shaped(const Value& result) const { return reshape(result, with_first(old_.shape(), trips_)); }
  std::vector<Value> each(Value (Widener::*form)(std::size_t) const) const {
    std::vector<Value> all(operands_.size());
    for (std::size_t i = 0; i < operands_.size(); ++i) all[i] = (this->*form)(i);
    return all;
  }

  const Value& old_;
  std::vector<Value> operands_;
  Size trips_;
};

}  // namespace

Size depth_of(const Value& value) {
  if (value.as<op::Conv>() != nullptr) return size_between(value.operand(1), 1, 4);
  return is_product(value) ? value.operand(0).dim(-1) : Size();
}

Value for_all_trips(const Value& old, std::vector<Value> operands, Size trips) {
  return std::visit(Widener(old, std::move(operands), trips), old.op());
}

std::vector<Value> for_all_trips(const std::vector<Value>& values, const Value& trip, const Value& numbers) {
  ValueMap<Value> widened{{trip, numbers}};
  for (const Value& old : topological_order({{}, values})) {
    std::vector<Value> operands = old.operands();
    for (Value& operand : operands) {
      if (const auto found = widened.find(operand); found != widened.end()) operand = found->second;
    }
    if (operands == old.operands()) continue;
    const Size elements = old.size() * numbers.size();
    if (elements > most_elements || elements * depth_of(old) > most_multiply_adds) throw NeedsValue();
    const Value& value = widened[old] = for_all_trips(old, std::move(operands), numbers.size());
    value.label("", old.origin());
  }
  std::vector<Value> results;
  for (const Value& value : values) {
    const auto found = widened.find(value);
    results.push_back(found != widened.end() ? found->second
                                             : broadcast_to(value, with_first(value.shape(), numbers.size())));
  }
  return results;
}

bool depends_on(const Value& value, const Value& trip) {
  return std::ranges::count(topological_order({{}, {value}}), trip) > 0;
}

}  // namespace anybatch::onnx
