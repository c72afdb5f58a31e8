#include "passes/pipeline.hpp"

#include <algorithm>

#include "passes/passes.hpp"
#include "passes/unrolled_recurrences.hpp"
#include "plan/free_sizes.hpp"
#include "plan/lifetimes.hpp"
#include "plan/sorting.hpp"

namespace anybatch {
namespace {

template <class Result>
Result observed(const PassObserver& observe, std::string_view pass, Result result) {
  if (observe) observe(pass, to_string(result));
  return result;
}

bool multiplies_f16(const Graph& graph) {
  return std::ranges::any_of(topological_order(graph), [](const Value& value) {
    return is_product(value) && *arithmetic_in(value.op()) == Arithmetic::f16;
  });
}

}  // namespace

Graph simplify(const Graph& graph, const PassObserver& observe) {
  Graph result = observed(observe, "recognition", with_composites_recognised(graph));
  result = observed(observe, "matmuls_as_convs", with_matmuls_as_convs(result));
  result = observed(observe, "cheaper_forms", with_cheaper_forms(result));
  result = observed(observe, "merged_axes", with_merged_axes_apart(result));
  result = observed(observe, "layouts", with_layouts_followed(result));
  // After the layouts, so that no transpose hides a batch norm.
  return observed(observe, "fold_into_convs", with_constants_folded_into_convs(result));
}

Plan make_plan(const Graph& graph, const ArithmeticChoice& arithmetic, const Target& device,
               const PassObserver& observe) {
  Graph result = observed(observe, "unrolled_recurrences", with_recurrences_unrolled(graph, device));
  result = observed(observe, "layer_scales", with_tiny_weights_scaled(result, arithmetic));
  result = observed(observe, "arithmetic", with_arithmetic(result, arithmetic));
  Target target = device;
  if (target.stores_half && multiplies_f16(result)) target.multiplies_bf16 = false;  // A plan stores one 16-bit type.
  result = observed(observe, "unread_rows", with_unread_rows_dropped(result));
  result = observed(observe, "fp8_products", with_fp8_products(result, target));
  Obstacles obstacles;
  result = observed(observe, "expansion", with_composites_expanded(result, target, obstacles));
  result = observed(observe, "bf16", with_bf16_imitated(result, target));
  result = observed(observe, "concats", with_cheaper_concats(result));
  result = observed(observe, "heads", with_aligned_heads(with_shared_heads_in_place(result), target));
  result = observed(observe, "small_groups", with_small_groups_widened(result, target));
  if (target.has_many_threads) result = observed(observe, "split_products", with_long_products_split(result));
  result = observed(observe, "staged_reductions", with_reductions_staged(result, target));
  if (target.joins_products) {
    result = observed(observe, "siblings", with_siblings_joined(result));
    result = observed(observe, "shortcuts", with_shortcuts_joined(result));
  }
  result = observed(observe, "aligned_channels", with_aligned_channels(result, target));
  Plan plan = observed(observe, "fuse", fuse(result, target));
  plan.expanded_attentions.merge(obstacles);
  // After fusion, so that what stays in registers is never rounded.
  plan = observed(observe, "narrow_storage", with_narrow_storage(std::move(plan), target));
  plan = observed(observe, "index_tables", with_small_index_tables(std::move(plan)));
  plan = observed(observe, "split_attention", with_attention_split(std::move(plan)));
  if (target.has_softmax) plan = observed(observe, "joined_attention", with_attention_joined(std::move(plan)));
  plan = observed(observe, "tile_kinds", with_tile_kinds(std::move(plan)));
  plan = observed(observe, "repeats", without_repeats(std::move(plan)));
  if (target.interprets_nests) plan = observed(observe, "unrolled_windows", with_windows_unrolled(std::move(plan)));
  if (target.sorts_in_arena) plan = with_room_to_sort(std::move(plan));
  if (!has_free_sizes(plan)) plan.arena_bytes = Lifetimes(plan, target.longest_joint).place(plan.buffers);
  return plan;
}

}  // namespace anybatch
