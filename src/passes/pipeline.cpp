#include "passes/pipeline.hpp"

#include "passes/passes.hpp"

namespace anybatch {
namespace {

template <class Result>
Result traced(const Trace& trace, std::string_view pass, Result result) {
  if (trace) trace(pass, to_string(result));
  return result;
}

}  // namespace

Graph simplify(const Graph& graph, const Trace& trace) {
  Graph result = traced(trace, "matmuls_as_convs", with_matmuls_as_convs(graph));
  result = traced(trace, "cheaper_forms", with_cheaper_forms(result));
  result = traced(trace, "layouts", with_layouts_followed(result));
  // After the layouts, so that no transpose hides a batch norm.
  return traced(trace, "fold_into_convs", with_constants_folded_into_convs(result));
}

Plan make_plan(const Graph& graph, const ArithmeticChoice& arithmetic, const Target& target, const Trace& trace) {
  Graph result = traced(trace, "arithmetic", with_arithmetic(graph, arithmetic));
  result = traced(trace, "unread_rows", with_unread_rows_dropped(result));
  if (target.joins_products) {
    result = traced(trace, "siblings", with_siblings_joined(result));
    result = traced(trace, "shortcuts", with_shortcuts_joined(result));
  }
  result = traced(trace, "aligned_channels", with_aligned_channels(result, target));
  Plan plan = traced(trace, "fuse", fuse(result, target));
  // After fusion, so that what stays in registers is never rounded.
  plan = traced(trace, "narrow_storage", with_narrow_storage(std::move(plan), target));
  plan = traced(trace, "attention", with_attention_fused(std::move(plan), target));
  return with_memory_planned(std::move(plan), target);
}

}  // namespace anybatch
