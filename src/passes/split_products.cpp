// Each tile of a product's results is one block's work, so a Gram matrix, a linear attention or a dense layer on a
// whole feature map would occupy a few SMs for a long time. K is cut at positions that depend on the layer alone, so
// the order of the sums is the same at any batch.
#include "builder/functions.hpp"
#include "passes/passes.hpp"
#include "passes/staged_reductions.hpp"

namespace anybatch {
namespace {

/// More results than this have tiles enough for a GPU.
constexpr int64_t most_results = 1 << 16;
constexpr int64_t deepest_whole = 2047;
/// A free K is judged where every free size is large, so this takes a picture's pixels, and no text's tokens.
constexpr int64_t deepest_whole_if_free = 1 << 21;
/// Weights are fetched ahead, so a layer that has them is cut only if it is this deep, this narrow and this short.
constexpr int64_t least_depth_of_weights = 8192;
constexpr int64_t least_depth_for_a_filter = 32;
constexpr int64_t most_rows_for_weights = 16;

/// Whole 16-byte pieces, so that each run is as well aligned as its row.
Value in_runs(const Value& x, int axis) {
  return in_chunks(x, axis, chunk_for(x.dim(axis), 128, 512, 8), literal(x.dtype(), 0));
}

bool is_long(const Value& product) {
  if (product.dtype() != DType::f32 || product.operand(0).dtype() != DType::f32) return false;
  const Size depth = product.operand(0).dim(-1);
  if (product.as<op::MatMul>() != nullptr) {
    return tends_to_exceed(depth, depth.is_free() ? deepest_whole_if_free : deepest_whole) &&
           !tends_to_exceed(product.size(), most_results);
  }
  const Value& weights = product.operand(1);
  const Size filters = product.dim(3);
  return product.as<op::Conv>()->groups == 1 && !weights.lazy() && weights.dim(1) * weights.dim(2) == 1 &&
         depth >= std::max<int64_t>(least_depth_of_weights, filters * least_depth_for_a_filter) &&
         !tends_to_exceed(product.size(), filters * most_rows_for_weights);
}

/// The runs become the last of the leading axes.
Value split(const Value& old, const op::MatMul& matmul, const Value& a, const Value& b) {
  const int runs = a.rank() - 2;
  const Value partial = apply(matmul, {move_axis(in_runs(a, runs + 1), runs + 1, runs), in_runs(b, runs)});
  partial.label("", old.origin());
  return sum(partial, {runs});
}

/// The runs become groups.
Value split(const Value& old, op::Conv geometry, const Value& image, const Value& weights) {
  const Value pixels = in_runs(image, 3);
  const Value filters = move_axis(in_runs(weights, 3), 3, 0);
  geometry.groups = pixels.dim(3);
  const Value partial = apply(geometry, {reshape(pixels, joined({sizes(image, 0, 3), {size_between(pixels, 3, 5)}})),
                                         reshape(filters, {size_between(filters, 0, 2), 1, 1, filters.dim(4)})});
  partial.label("", old.origin());
  return sum(reshape(partial, joined({sizes(old, 0, 3), sizes(filters, 0, 2)})), {3});
}

}  // namespace

Graph with_long_products_split(const Graph& graph) {
  return rewrite(graph, [](const Value& old, std::vector<Value> x) {
    const auto* matmul = old.as<op::MatMul>();
    const auto* conv = old.as<op::Conv>();
    if ((matmul == nullptr && conv == nullptr) || !is_long(old)) return apply(old.op(), std::move(x));
    return reshape(matmul != nullptr ? split(old, *matmul, x[0], x[1]) : split(old, *conv, x[0], x[1]), old.shape());
  });
}

}  // namespace anybatch
