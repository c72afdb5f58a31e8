#include "onnx/ops/pooling.hpp"

#include <algorithm>
#include <cmath>

#include "onnx/ops/windows.hpp"

namespace anybatch::onnx {
namespace {

Axes spatial_axes(const Value& x) { return axis_range(2, x.rank()); }

struct Pool {
  Pool(const NodeContext& node, const Value& x)
      : declared(geometry_of(node, sizes(x, 2, x.rank()), node.integers("kernel_shape"))), actual(declared) {
    if (!node.flag("ceil_mode")) return;
    for (int i = 0; i < actual.rank(); ++i) {
      const Window& window = actual.windows[i];
      const Size data_end = actual.before[i] + x.dim(2 + i);
      Size last_start = round_up(std::max<Size>(data_end + actual.after[i] - extent(window), 0), window.stride);
      if (last_start >= data_end) last_start -= window.stride;  // No window may begin in the padding at the end.
      actual.after[i] = std::max<Size>(last_start + extent(window) - data_end, 0);
    }
  }

  /// [n, c, positions..., window...].
  Value windows(const Value& x, double fill) const {
    return sliding_windows(actual.padded(x, 2, like(x, fill)), 2, actual.windows);
  }
  Value reduced(ReduceOp function, const Value& windows) const {
    const int rank = 2 + actual.rank();
    return reshape(reduce(function, windows, axis_range(rank, windows.rank())), sizes(windows, 0, rank));
  }

  Geometry declared;
  Geometry actual;  ///< With the padding that ceil_mode adds.
};

Operands lower_max_pool(const NodeContext& node) {
  const Value& x = node.input(0);
  const Pool pool(node, x);
  const Value windows = pool.windows(x, -infinity);
  const Value y = pool.reduced(ReduceOp::max, windows);
  if (!node.wants_output(1)) return {y};

  const Value places = pool.windows(reshape(iota(x.size()), x.shape()), infinity);
  const Value best = reshape(y, joined({y.shape(), Sizes(pool.actual.rank(), 1)}));
  const Value hit = equal(windows, best) | is_nan(windows);
  const Value first =
      min(pool.reduced(ReduceOp::min, where(hit, places, like(places, infinity))), size_as(DType::i64, x.size() - 1));
  if (!node.flag("storage_order")) return {y, first};
  Axes column_major{0, 1};
  for (int axis = x.rank() - 1; axis >= 2; --axis) column_major.push_back(axis);
  const Value renumbered = permute(reshape(iota(x.size()), select_axes(x.shape(), column_major)), column_major);
  return {y, gather(reshape(renumbered, {x.size()}), first, 0)};
}

Value lower_lp_pool(const NodeContext& node) {
  const auto p = static_cast<double>(node.count("p", 2));
  const Pool pool(node, node.input(0));
  return power(pool.reduced(ReduceOp::sum, pool.windows(power(abs(node.input(0)), p), 0)), 1 / p);
}

Value lower_global_lp_pool(const NodeContext& node) {
  const auto p = static_cast<double>(node.count("p", 2));
  return power(sum(power(abs(node.input(0)), p), spatial_axes(node.input(0))), 1 / p);
}

Value lower_max_unpool(const NodeContext& node) {
  const Value& x = node.input(0);
  const Geometry geometry = geometry_of(node, sizes(x, 2, x.rank()), node.integers("kernel_shape"));
  Sizes shape = x.shape();
  for (int i = 0; i < geometry.rank(); ++i) {
    const Window& window = geometry.windows[i];
    shape[2 + i] = (shape[2 + i] - 1) * window.stride + window.size - geometry.before[i] - geometry.after[i];
  }
  if (node.has_input(2)) shape = node.known_sizes(2);
  const Size size = element_count(shape);
  const Value places = wrap_indices(reshape(node.input(1), {x.size()}), size);
  return reshape(apply(op::Scatter{}, {full(x.dtype(), {size, 1}, 0), places, reshape(x, {x.size(), 1})}), shape);
}

/// The first position and the count of each bin of a region along one axis, cut to the image.
std::vector<std::pair<int64_t, int64_t>> region_bins(float from, float to, int64_t bins, int64_t size) {
  const float start = std::round(from);
  const float length = std::max(std::round(to) - start + 1, 1.0F) / static_cast<float>(bins);
  const auto inside = [&](float at) {
    return at > 0 ? static_cast<int64_t>(std::min(at, static_cast<float>(size))) : 0;
  };
  std::vector<std::pair<int64_t, int64_t>> spans;
  for (int64_t bin = 0; bin < bins; ++bin) {
    const int64_t first = inside(start + std::floor(static_cast<float>(bin) * length));
    spans.emplace_back(first, inside(start + std::ceil(static_cast<float>(bin + 1) * length)) - first);
  }
  return spans;
}

Value lower_max_roi_pool(const NodeContext& node) {
  const Value& x = node.input_of_rank(0, 4);
  const Value& regions = node.input_of_rank(1, 2);
  const Sizes bins = node.integers("pooled_shape");
  require(bins.size() == 2 && regions.dim(1) == 5, "it takes two pooled sizes, and five numbers for each region");
  const Sizes shape = joined({{regions.dim(0), x.dim(1)}, bins});
  if (element_count(shape) == 0) return full(x.dtype(), shape, 0);
  node.need_all_values({{x.dtype(), shape}});

  const Value pixels = channels_last(x);
  const Tensor boxes = known(cast(regions, DType::f32) * node.real("spatial_scale", 1));
  const std::vector<int64_t> images = known_integers(wrap_indices(pick(regions, 1, 0), x.dim(0)));
  const Sizes strides = dense_strides(pixels.shape());
  std::vector<Value> maxima;
  for (int64_t i = 0; i < regions.dim(0); ++i) {
    const auto box = boxes.values<float>().subspan(5 * i + 1, 4);
    for (const auto& [top, height] : region_bins(box[1], box[3], bins[0], x.dim(2))) {
      for (const auto& [left, width] : region_bins(box[0], box[2], bins[1], x.dim(3))) {
        const op::View bin{
            {1, height, width, x.dim(1)}, strides, images[i] * strides[0] + top * strides[1] + left * strides[2]};
        maxima.push_back(height > 0 && width > 0 ? reduce(ReduceOp::max, apply(bin, {pixels}), {1, 2})
                                                 : full(x.dtype(), {1, 1, 1, x.dim(1)}, 0));
      }
    }
  }
  return channels_first(reshape(concat(maxima, 0), joined({{regions.dim(0)}, bins, {x.dim(1)}})));
}

}  // namespace

Value average_pool(const NodeContext& node, const Value& x) {
  const Pool pool(node, x);
  const Value total = pool.reduced(ReduceOp::sum, pool.windows(x, 0));
  if (!pool.actual.pads()) return total / static_cast<double>(element_count(pool.actual.kernel()));
  const auto is_dilated = [](const Window& window) { return window.dilation > 1; };
  if (node.flag("count_include_pad") && pool.actual.after != pool.declared.after &&
      std::ranges::any_of(pool.actual.windows, is_dilated)) {
    throw unsupported(
        "dilations with ceil_mode and count_include_pad are not supported: ONNX and ONNX Runtime disagree on the "
        "divisor");
  }
  // The divisors are the same pooling of ones. What ceil_mode adds to the padding never counts.
  Value ones = full(x.dtype(), joined({{1, 1}, sizes(x, 2, x.rank())}), 1);
  ones = pool.declared.padded(ones, 2, like(x, node.flag("count_include_pad") ? 1 : 0));
  for (int i = 0; i < pool.actual.rank(); ++i)
    ones = pad_axis(ones, 2 + i, 0, pool.actual.after[i] - pool.declared.after[i]);
  const Value counts = pool.reduced(ReduceOp::sum, sliding_windows(ones, 2, pool.actual.windows));
  const std::optional<Literal> same = uniform_value(counts);
  return total / (same ? scalar(*same) : counts);
}

Value global_average_pool(const Value& x) { return mean(x, spatial_axes(x)); }

Operators pooling_operators() {
  using N = const NodeContext&;
  return {
      {"AveragePool", +[](N n) { return average_pool(n, n.input(0)); },
       "auto_pad ceil_mode count_include_pad dilations kernel_shape pads strides", Trait::in_f32},
      {"GlobalAveragePool", +[](N n) { return global_average_pool(n.input(0)); }, "", Trait::in_f32},
      {"GlobalLpPool", lower_global_lp_pool, "p", Trait::in_f32},
      {"GlobalMaxPool", +[](N n) { return reduce(ReduceOp::max, n.input(0), spatial_axes(n.input(0))); }},
      {"LpPool", lower_lp_pool, "auto_pad ceil_mode dilations kernel_shape p pads strides", Trait::in_f32},
      {"MaxPool", lower_max_pool, "auto_pad ceil_mode dilations kernel_shape pads storage_order strides"},
      {"MaxRoiPool", lower_max_roi_pool, "pooled_shape spatial_scale", Trait::on_host},
      {"MaxUnpool", lower_max_unpool, "kernel_shape pads strides", Trait::none, {2}},
  };
}

}  // namespace anybatch::onnx
