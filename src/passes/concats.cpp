// A concat is a kernel for each part that cannot be written straight into it. These forms need fewer.
#include <algorithm>
#include <map>

#include "builder/functions.hpp"
#include "passes/passes.hpp"

namespace anybatch {
namespace {

/// Shorter runs of elements than this are too few for a vector.
constexpr int64_t shortest_run = 8;

bool is_same_part(const Value& a, const Value& b) {
  return without_reshapes(a) == without_reshapes(b) && identical(a.shape(), b.shape());
}

/// A roll, in which the end of a tensor comes before its start, as a gather. Null for anything else.
Value as_roll(const std::vector<Value>& parts, int axis, const Sizes& shape) {
  const Sizes strides = dense_strides(shape);
  const auto is_slice = [&](const Value& part, Size first) {
    const auto* view = part.as<op::View>();
    const auto keeps_stride = [&](int i) {
      return identical(part.dim(i), 1) || identical(view->strides[i], strides[i]);
    };
    return view != nullptr && identical(view->offset, first * strides[axis]) &&
           std::ranges::all_of(axis_range(0, part.rank()), keeps_stride);
  };
  const Size start = parts[1].dim(axis);
  if (shape[axis].is_free() || start.is_free() || tends_to_exceed(shortest_run, strides[axis]) ||
      !is_slice(parts[0], start) || !is_slice(parts[1], 0) || parts[0].operand(0) != parts[1].operand(0) ||
      !identical(parts[0].operand(0).size(), element_count(shape))) {
    return {};
  }
  return gather(reshape(parts[0].operand(0), shape), modulo(iota(shape[axis]) + start, integers({shape[axis]})), axis);
}

/// The tensor that a part is a slice of, perhaps negated.
Value sliced_from(const Value& part) {
  const Value& plain = without_reshapes(part);
  if (plain.is(ScalarOp::neg)) return sliced_from(plain.operand(0));
  return plain.as<op::View>() != nullptr ? plain.operand(0) : Value();
}

/// Two halves of one tensor, as in a rotary embedding, as a choice between them, which fuses into what follows. Null
/// for anything else.
Value as_choice(const std::vector<Value>& parts, int axis, const Sizes& shape) {
  const Value whole = sliced_from(parts[0]);
  if (!whole || whole != sliced_from(parts[1]) || !identical(parts[0].shape(), parts[1].shape()) ||
      tends_to_exceed(shortest_run, size_between(parts[0], axis, parts[0].rank()))) {
    return {};
  }
  const Value is_first = along(equal(iota(2), integers({0})), axis, parts[0].rank() + 1);
  return reshape(where(is_first, unsqueeze(parts[0], axis), unsqueeze(parts[1], axis)), shape);
}

using Users = ValueMap<std::vector<Value>>;

/// Whether a value is a convolution's result, after at most some elementwise work, and has one user.
bool is_private_result(const Value& value, const Users& users) {
  const Value* source = &value;
  while (is_reshape(*source) || source->as<op::Map>() != nullptr)
    source = &source->operand(source->operand(0).is_constant() ? source->operands().size() - 1 : 0);
  return source->as<op::Conv>() != nullptr && users.at(value).size() == 1;
}

/// The elementwise work on a concat and constants, such as a batch norm and its activation. Empty unless only the last
/// of it is used elsewhere.
ValueSet work_after(const Value& concat, const Users& users) {
  ValueSet work{concat};
  const auto is_known = [&](const Value& x) { return x.is_constant() || work.contains(x); };
  Value last = concat;
  for (std::map<std::uint64_t, Value> waiting{{concat.serial(), concat}}; !waiting.empty();) {
    const Value value = waiting.extract(waiting.begin()).mapped();
    const bool belongs = value.as<op::Map>() != nullptr && value.dtype() == DType::f32 &&
                         identical(value.shape(), concat.shape()) && std::ranges::all_of(value.operands(), is_known);
    if (value != concat && !belongs) continue;
    work.insert(last = value);
    for (const Value& user : users.at(value)) waiting.emplace(user.serial(), user);
  }
  const auto stays_inside = [&](const Value& x) { return x == last || std::ranges::all_of(users.at(x), is_known); };
  if (!std::ranges::all_of(work, stays_inside)) work.clear();
  work.erase(concat);
  return work;
}

/// Does such work on each part before they are joined, so that it runs in the parts' epilogues.
Graph with_work_before_concats(const Graph& graph) {
  const Users users = users_of(graph);
  ValueSet moved;
  return rewrite(graph, [&](const Value& old, std::vector<Value> operands) {
    if (old.as<op::Concat>() != nullptr && old.dtype() == DType::f32 &&
        std::ranges::all_of(old.operands(), [&](const Value& part) { return is_private_result(part, users); }))
      moved.merge(work_after(old, users));
    const auto whole = std::ranges::find_if(operands, [](const Value& x) { return x.as<op::Concat>() != nullptr; });
    if (!moved.contains(old) || whole == operands.end()) return apply(old.op(), std::move(operands));

    const int axis = whole->as<op::Concat>()->axis;
    std::vector<Value> parts;
    for (Size first = 0; const Value& part : whole->operands()) {
      std::vector<Value> own = operands;
      for (Value& x : own) {
        if (x.as<op::Concat>() != nullptr) {
          x = Value(x.operand(parts.size()));
        } else if (!identical(x.dim(axis), 1)) {
          x = slice(x, axis, first, part.dim(axis));
        }
      }
      parts.push_back(apply(old.op(), std::move(own)));
      first += part.dim(axis);
    }
    return concat(parts, axis);
  });
}

Graph with_fewer_parts(const Graph& graph) {
  const Users users = users_of(graph);
  const auto is_map = [](const Value& value) { return value.as<op::Map>() != nullptr; };
  ValueMap<std::pair<Value, Value>> latest;  // By their first part, the last concat so far and its replacement.
  return rewrite(graph, [&](const Value& old, std::vector<Value> operands) {
    const auto* concat = old.as<op::Concat>();
    if (concat == nullptr) return apply(old.op(), std::move(operands));
    if (operands.size() == 2) {
      const bool fuses = std::ranges::all_of(users.at(old), is_map);
      if (Value choice = fuses ? as_choice(operands, concat->axis, old.shape()) : Value()) return choice;
      if (Value roll = as_roll(operands, concat->axis, old.shape())) return roll;
    }
    auto& [earlier, replacement] = latest[without_reshapes(old.operand(0))];
    if (earlier && earlier.as<op::Concat>()->axis == concat->axis &&
        std::ranges::mismatch(earlier.operands(), old.operands(), is_same_part).in1 == earlier.operands().end()) {
      if (earlier.operands().size() == operands.size()) return replacement;
      operands.erase(operands.begin() + 1, operands.begin() + std::ssize(earlier.operands()));
      operands.front() = replacement;
    }
    earlier = old;
    return replacement = apply(old.op(), std::move(operands));
  });
}

}  // namespace

Graph with_cheaper_concats(const Graph& graph) { return with_fewer_parts(with_work_before_concats(graph)); }

}  // namespace anybatch
