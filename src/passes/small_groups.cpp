// A grouped convolution is a GEMM for each group, and a small group fills little of a tile.
#include <algorithm>

#include "builder/functions.hpp"
#include "passes/passes.hpp"

namespace anybatch {
namespace {

/// A group should have a multiple of this many filters, and of this many bytes of each pixel, to suit wgmma.
constexpr int64_t tile_columns = 32;
constexpr int64_t tile_depth_bytes = 32;
constexpr int64_t mma_columns = 8;
/// The narrowest tile of any kernel.
constexpr int64_t fewest_columns = 16;
/// Merging multiplies the arithmetic, so it stops at this many channels, or twice as many if no groups are left.
constexpr int64_t most_merged_channels = 64;

/// The values in which a NaN of the model's inputs has already reached every channel, by way of a dense product.
ValueSet mixed_values(const Graph& graph) {
  ValueSet mixed;
  for (const Value& value : topological_order(graph)) {
    const auto is_mixed = [&](const Value& x) { return mixed.contains(x) || x.is_constant() || x.as<op::Table>(); };
    const auto* conv = value.as<op::Conv>();
    const bool is_dense = is_product(value) && (conv == nullptr || conv->groups == 1);
    if (is_dense || (!value.operands().empty() && std::ranges::all_of(value.operands(), is_mixed))) mixed.insert(value);
  }
  return mixed;
}

/// How many groups should become one on the tensor cores.
int64_t groups_to_merge(const Value& conv, const Target& target) {
  const op::Conv& geometry = *conv.as<op::Conv>();
  const int64_t element_bytes = tensor_core_bytes(conv, target);
  if (element_bytes == 0) return 1;
  const int64_t channels = conv.operand(1).dim(3);
  const int64_t filters = conv.dim(3) / geometry.groups;
  // A kernel for small groups needs less merging.
  const bool has_own_kernel =
      element_bytes == 2 && target.has_small_groups && conv.operand(1).size() > channels * conv.dim(3);
  const int64_t columns = has_own_kernel ? mma_columns : tile_columns;
  const int64_t depth_bytes = has_own_kernel ? target.row_alignment : tile_depth_bytes;
  std::optional<int64_t> second_best;
  for (int64_t count = 1; count == 1 || count * channels <= most_merged_channels; ++count) {
    if (geometry.groups % count != 0) continue;
    const int64_t bytes = count * channels * element_bytes;
    if (count * filters < fewest_columns) continue;
    if (count * filters % columns == 0 && bytes % depth_bytes == 0) return count;
    if (!second_best && bytes % target.row_alignment == 0) second_best = count;
  }
  return geometry.groups * channels <= 2 * most_merged_channels ? geometry.groups : second_best.value_or(1);
}

/// The weights of `count` groups at a time as one block-diagonal matrix.
Value merged(const Value& weights, int64_t groups, int64_t count) {
  const Size channels = weights.dim(3);
  const Value blocks = reshape(weights, {groups / count, count, weights.size() / groups / channels, 1, channels});
  const Value on_diagonal = equal(along(iota(count), 1, 5), along(iota(count), 3, 5));
  return reshape(where(on_diagonal, blocks, like(weights, 0)), joined({sizes(weights, 0, 3), {count * channels}}));
}

bool is_wide_line(const Value& conv) {
  const Value& weights = conv.operand(1);
  const int64_t window = (weights.dim(2) - 1) * conv.as<op::Conv>()->dilation[1] + 1;
  return window > widest_depthwise_window && weights.dim(1) == 1 && identical(conv.operand(0).dim(1), 1) &&
         identical(conv.dim(1), 1);
}

/// A convolution along a row as one down a column.
Value upright(op::Conv geometry, std::vector<Value> operands) {
  for (auto* pair : {&geometry.stride, &geometry.dilation}) std::swap(pair->at(0), pair->at(1));
  for (auto* pair : {&geometry.pad_before, &geometry.pad_after}) std::swap(pair->at(0), pair->at(1));
  for (Value& x : operands) x = reshape(x, {x.dim(0), x.dim(2), 1, x.dim(3)});
  return apply(geometry, std::move(operands));
}

}  // namespace

Graph with_small_groups_widened(const Graph& graph, const Target& target) {
  const ValueSet mixed = target.joins_products ? mixed_values(graph) : ValueSet();
  return rewrite(graph, [&](const Value& old, std::vector<Value> operands) {
    const auto* conv = old.as<op::Conv>();
    if (conv == nullptr || conv->groups == 1) return apply(old.op(), std::move(operands));
    op::Conv geometry = *conv;
    const int64_t channels = operands[1].dim(3);
    const int64_t filters = old.dim(3) / geometry.groups;
    if (channels == 1 && filters == 1) {
      const bool turns = target.joins_products && is_wide_line(old);
      return turns ? reshape(upright(geometry, std::move(operands)), old.shape())
                   : apply(geometry, std::move(operands));
    }

    // Zero times NaN is NaN, so merged groups would not keep one to themselves.
    const bool may_merge = target.joins_products && (old.dtype() == DType::i32 || mixed.contains(old.operand(0)));
    if (const int64_t count = may_merge ? groups_to_merge(old, target) : 1; count > 1) {
      operands[1] = merged(operands[1], geometry.groups, count);
      geometry.groups /= count;
    } else if (channels == 1 && filters < fewest_columns) {
      operands[0] = repeat(operands[0], 3, filters);
      geometry.groups *= filters;
    }
    return apply(geometry, std::move(operands));
  });
}

}  // namespace anybatch
