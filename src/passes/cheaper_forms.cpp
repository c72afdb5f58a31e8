#include <algorithm>
#include <cmath>
#include <ranges>

#include "builder/build.hpp"
#include "passes/passes.hpp"

namespace anybatch {
namespace {

/// A window this large is cheaper in two passes, although the first must be stored.
constexpr int64_t smallest_split_window = 25;

/// x * factor, where x may lie under views.
struct Scaled {
  Value x;
  double factor = 1;
};

Scaled as_scaled(const Value& value) {
  if (value.as<op::View>() != nullptr) {
    const Scaled inner = as_scaled(value.operand(0));
    return inner.factor == 1 ? Scaled{value} : Scaled{apply(value.op(), {inner.x}), inner.factor};
  }
  const bool scales = value.is(ScalarOp::mul) || value.is(ScalarOp::div);
  if (!scales || value.dtype() != DType::f32 || value.operand(1).constant() == nullptr || value.operand(1).size() > 1)
    return {value};
  const double number = element_of(*value.operand(1).constant(), 0).real;
  const double factor = value.is(ScalarOp::div) ? 1 / number : number;
  // Only a factor near 1 is moved, since the unscaled x may be stored as f16.
  return std::abs(std::log2(std::abs(factor))) <= 5 ? Scaled{value.operand(0), factor} : Scaled{value};
}

/// Separable pooling. At stride 1 along an axis, neighbouring windows mostly overlap, so the window's other axis is
/// reduced first, once for each input position along this one.
Value in_two_passes(const op::Reduce& op, const Value& windows) {
  const auto* view = windows.as<op::View>();
  if (view == nullptr || op.axes.size() != 2 ||
      tends_to_exceed(smallest_split_window, element_count(select_axes(view->shape, op.axes))))
    return {};
  const int tap = op.axes[0];
  for (int position = 0; position < windows.rank(); ++position) {
    if (position == tap || position == op.axes[1] || view->shape[position] == 1 ||
        !identical(view->strides[position], view->strides[tap]))
      continue;
    op::View lines = *view;
    lines.shape[position] += std::exchange(lines.shape[tap], 1) - 1;
    const Value partial = reduce(op.function, apply(lines, {windows.operand(0)}), {op.axes[1]});
    op::View again{partial.shape(), dense_strides(partial.shape())};
    again.shape[position] = view->shape[position];
    again.shape[tap] = view->shape[tap];
    again.strides[tap] = again.strides[position];
    return reduce(op.function, apply(again, {partial}), {tap});
  }
  return {};
}

/// The elementwise work whose results are an attention's scores.
ValueSet terms_of_scores(const Graph& graph) {
  ValueSet terms;
  const ValueMap<std::vector<Value>> users = users_of(graph);
  const std::vector<Value> order = topological_order(graph);
  for (const Value& value : std::views::reverse(order)) {
    const auto takes_it_as_a_term = [&](const Value& user) {
      if (user.as<op::Attention>() != nullptr) return user.operand(1) != value;
      const bool is_linear = user.is(ScalarOp::add) || user.is(ScalarOp::select) || user.as<op::View>() != nullptr;
      return is_linear && terms.contains(user);
    };
    const std::vector<Value>& all = users.at(value);
    if (!all.empty() && std::ranges::all_of(all, takes_it_as_a_term)) terms.insert(value);
  }
  return terms;
}

Value cheaper(const Value& old, std::vector<Value> operands, const ValueSet& scores) {
  if (is_product(old) && old.as<op::Conv>() == nullptr) {
    const Scaled a = old.as<op::MatMul>() != nullptr ? as_scaled(operands[0]) : Scaled{operands[0]};
    const Scaled b = as_scaled(operands[1]);
    const Value product = apply(old.op(), {a.x, b.x});
    return a.factor * b.factor == 1 ? product : product * (a.factor * b.factor);
  }
  // A division becomes a multiplication only where the last bit cannot change a rounding or a comparison: by a root
  // that many elements share, and of a matrix product's results or an attention's scores.
  if (old.is(ScalarOp::div) && old.dtype() == DType::f32 && operands[1].is(ScalarOp::sqrt) &&
      operands[1].size() < old.size()) {
    return operands[0] * (1.0 / operands[1]);
  }
  Value value = apply(old.op(), std::move(operands));
  if (value.is(ScalarOp::div) && (value.operand(0).as<op::MatMul>() != nullptr || scores.contains(old))) {
    if (const Scaled scaled = as_scaled(value); scaled.factor != 1) return scaled.x * scaled.factor;
  }
  const auto* pool = value.as<op::Reduce>();
  const Value split = pool != nullptr ? in_two_passes(*pool, value.operand(0)) : Value{};
  return split ? split : value;
}

}  // namespace

Graph with_cheaper_forms(const Graph& graph) {
  const ValueSet scores = terms_of_scores(graph);
  return rewrite(graph, [&](const Value& old, std::vector<Value> x) { return cheaper(old, std::move(x), scores); });
}

}  // namespace anybatch
