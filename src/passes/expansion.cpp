#include "builder/composites.hpp"
#include "builder/functions.hpp"
#include "passes/passes.hpp"
#include "passes/staged_reductions.hpp"

namespace anybatch {
namespace {

/// Shorter rows are faster in a loop nest, whose vectors run across the rows.
constexpr int64_t shortest_softmax = 32;
/// A longer one is worth cutting, so that threads share it.
constexpr int64_t longest_softmax = 1 << 20;

/// Null unless it is a softmax of rows that suit a kernel of their own.
Value as_softmax_of_rows(const op::Normalize& op, const Value& x) {
  using enum op::Normalize::Kind;
  const Size length = size_between(x, op.axes.front(), x.rank());
  const bool suits = (op.kind == softmax || op.kind == log_softmax) && x.dtype() == DType::f32 &&
                     identical(length, element_count(select_axes(x.shape(), op.axes))) &&
                     (length.is_free() || (length >= shortest_softmax && length <= longest_softmax));
  if (!suits) return {};
  const Value rows = reshape(x, {size_between(x, 0, op.axes.front()), length});
  return reshape(apply(op::Normalize{op.kind, {1}}, {rows}), x.shape());
}

Graph with_attentions_expanded(const Graph& graph, const Target& target, Obstacles& obstacles) {
  return rewrite(graph, [&](const Value& old, std::vector<Value> operands) {
    const auto* attention = old.as<op::Attention>();
    if (attention == nullptr) return apply(old.op(), std::move(operands));
    if (!target.fuses_attention) obstacles.emplace(old.origin(), "it needs Ampere or a later GPU");
    if (attention->arithmetic == Arithmetic::bf16 && !has_half_operands(attention->arithmetic, target))
      obstacles.emplace(old.origin(), "bf16 is imitated beside layers in fp16");
    if (obstacles.contains(old.origin())) return expanded(old.op(), std::move(operands));
    return apply(old.op(), std::move(operands));
  });
}

}  // namespace

Graph with_composites_expanded(const Graph& graph, const Target& target, Obstacles& obstacles) {
  return rewrite(with_attentions_expanded(graph, target, obstacles), [&](const Value& old, std::vector<Value> x) {
    const auto* norm = old.as<op::Normalize>();
    if (Value whole = norm != nullptr && target.has_softmax ? as_softmax_of_rows(*norm, x[0]) : Value()) return whole;
    if (Value staged = norm != nullptr ? standardized_in_stages(*norm, x[0], target) : Value()) return staged;
    const auto* map = old.as<op::Map>();
    const bool is_taken =
        old.as<op::Attention>() != nullptr || (map != nullptr && is_gelu(map->function) && target.has_gelu);
    return is_taken ? apply(old.op(), std::move(x)) : expanded(old.op(), std::move(x));
  });
}

}  // namespace anybatch
