#include "onnx/ops/sampling.hpp"

#include <algorithm>
#include <cmath>

#include "base/system/threads.hpp"
#include "interpreter/region_pooler.hpp"
#include "onnx/ops/windows.hpp"

namespace anybatch::onnx {
namespace {

/// One neighbour of each sampled point along one axis.
struct Tap {
  Value position;  ///< A whole number, as a float. It may lie outside the image.
  Value weight;
};

std::vector<Tap> linear_taps(const Value& at) {
  const Value low = floor(at);
  return {{low, low + 1 - at}, {low + 1, at - low}};
}

std::vector<Tap> cubic_taps(const Value& at) {
  constexpr double a = -0.75;
  const auto inner = [](const Value& d) { return (d * (a + 2) - (a + 3)) * d * d + 1; };
  const auto outer = [](const Value& d) { return (((d - 5) * d + 8) * d - 4) * a; };
  const Value low = floor(at);
  const Value t = at - low;
  return {{low - 1, outer(t + 1)}, {low, inner(t)}, {low + 1, inner(1 - t)}, {low + 2, outer(2 - t)}};
}

/// Blends the pixels of a channels-last image [n, ..., c] by `taps`, one list for each spatial axis, whose tensors
/// broadcast to [n, points...]. Pixels outside the image are 0. Gives [n, points..., c].
Value sample(const Value& image, const std::vector<std::vector<Tap>>& taps) {
  require(image.size() > 0, "the image is empty");
  if (taps.size() > 4) throw unsupported("sampling along more than 4 axes is not supported");
  struct Corner {
    Value row;
    Value weight;
  };
  const int rank = taps.at(0).at(0).position.rank();
  std::vector<Corner> corners{{along(iota(image.dim(0)), 0, rank), {}}};
  for (int axis = 0; axis < std::ssize(taps); ++axis) {
    const Size size = image.dim(1 + axis);
    std::vector<Corner> longer;
    for (const auto& [position, weight] : taps[axis]) {
      const Value zero = like(position, 0);
      const Value inside = less_equal(zero, position) & less(position, size_as(position.dtype(), size));
      const Value index = cast(where(inside, position, zero), DType::i64);
      const Value share = cast(where(inside, weight, zero), image.dtype());
      for (const Corner& corner : corners) {
        longer.push_back({corner.row * size + index, corner.weight ? corner.weight * share : share});
      }
    }
    corners = std::move(longer);
  }
  const Value pixels = reshape(image, {size_between(image, 0, image.rank() - 1), image.dim(-1)});
  Value total;
  for (const Corner& corner : corners) {
    const Value term = gather(pixels, corner.row, 0) * unsqueeze(corner.weight, rank);
    total = total ? total + term : term;
  }
  return total;
}

/// Folds positions into [low, high] as mirrors at both ends would.
Value reflected(const Value& at, double low, const Value& high) {
  const Value span = high - low;
  return high - abs(map(ScalarOp::rem, {abs(at - low), span * 2}) - span);
}

Value lower_grid_sample(const NodeContext& node) {
  const Value& given = node.input(0);
  const Value x = is_float(given.dtype()) ? given : cast(given, DType::f64);
  const Value grid = widened(node.input_of_rank(1, x.rank()));
  const int axes = x.rank() - 2;
  require(grid.dim(0) == x.dim(0) && grid.dim(-1) == axes, "the grid does not fit the input");
  const std::string_view mode = node.choice("mode", {"linear", "bilinear", "nearest", "cubic", "bicubic"});
  const std::string_view padding = node.choice("padding_mode", {"zeros", "border", "reflection"});
  const double margin = node.flag("align_corners") ? 0 : 0.5;

  std::vector<std::vector<Tap>> taps;
  for (int axis = 0; axis < axes; ++axis) {
    const Value last = size_as(grid.dtype(), x.dim(2 + axis) - 1);
    const auto folded = [&](const Value& at) {
      if (padding == "zeros") return at;
      const bool reflects = padding == "reflection" && x.dim(2 + axis) > 1;
      return min(max(reflects ? reflected(at, -margin, last + margin) : at, 0), last);
    };
    // The grid lists the innermost axis first.
    const Value at = (pick(grid, axes + 1, axes - 1 - axis) + 1) * (last / 2 + margin) - margin;
    if (mode == "nearest") {
      taps.push_back({{round(folded(at)), like(at, 1)}});
    } else if (mode.ends_with("linear")) {
      taps.push_back(linear_taps(folded(at)));
    } else {
      for (Tap& tap : taps.emplace_back(cubic_taps(at))) tap.position = folded(tap.position);
    }
  }
  return cast(channels_first(sample(channels_last(x), taps)), given.dtype());
}

Value lower_affine_grid(const NodeContext& node) {
  const Value& theta = node.input_of_rank(0, 3);
  const Sizes size = node.known_sizes(1);
  const int axes = static_cast<int>(size.size()) - 2;
  require(axes > 0 && theta.shape() == Sizes{size[0], axes, axes + 1}, "theta does not fit the size");
  const auto column = [&](int i) { return reshape(pick(theta, 2, i), joined({{size[0]}, Shape(axes, 1), {axes}})); };
  Value grid = column(axes);
  for (int axis = 0; axis < axes; ++axis) {
    const Value length = size_as(theta.dtype(), size[2 + axis]);
    const Value steps = cast(iota(size[2 + axis]), theta.dtype()) * 2;
    const Value base = node.flag("align_corners") ? steps / max(length - 1, 1) - 1 : (steps + 1) / length - 1;
    grid = grid + along(base, 1 + axis, axes + 2) * column(axes - 1 - axis);
  }
  return grid;
}

Value lower_crop_and_resize(const NodeContext& node) {
  const Value& features = node.input_of_rank(0, 4);
  const Value boxes = reshape(node.input(1), {features.dim(0), node.input(1).dim(1), 4, 1, 1});
  std::array<Value, 2> at;
  for (const int axis : {0, 1}) {
    const int64_t count = node.count(axis == 0 ? "crop_height" : "crop_width");
    const auto last = static_cast<double>(features.dim(2 + axis) - 1);
    const Value start = pick(boxes, 2, axis);
    const Value end = pick(boxes, 2, 2 + axis);
    const Value steps = along(cast(iota(count), boxes.dtype()), 2 + axis, 4);
    at.at(axis) = count == 1 ? (start + end) * 0.5 * last
                             : start * last + steps * ((end - start) * last / static_cast<double>(count - 1));
  }
  return move_axis(sampled_inside(channels_last(features), at, 0), 4, 2);
}

Value lower_deform_conv(const NodeContext& node) {
  const Value& x = node.input(0);
  const Value& w = node.input_of_rank(1, x.rank());
  const Geometry geometry = geometry_of(node, sizes(x, 2, x.rank()), kernel_of(node, w));
  const int axes = geometry.rank();
  const int64_t n = x.dim(0);
  const int64_t sets = node.count("offset_group", 1);
  const int64_t groups = node.count("group", 1);
  const Shape kernel = geometry.kernel();
  const Sizes out = sizes(node.input_of_rank(2, x.rank()), 2, x.rank());
  const Sizes points = joined({{n * sets}, kernel, out});
  const Value offsets = reshape(node.input(2), joined({{n * sets}, kernel, {axes}, out}));

  std::vector<std::vector<Tap>> taps;
  for (int i = 0; i < axes; ++i) {
    const Window& window = geometry.windows[i];
    const Value regular = along(iota(kernel[i]) * static_cast<double>(window.dilation), 1 + i, 1 + 2 * axes) +
                          along(iota(out[i]) * static_cast<double>(window.stride), 1 + axes + i, 1 + 2 * axes);
    taps.push_back(
        linear_taps(pick(offsets, 1 + axes, i) + cast(regular - static_cast<double>(geometry.before[i]), x.dtype())));
  }
  const Value image = reshape(x, joined({{n * sets, x.dim(1) / sets}, sizes(x, 2, x.rank())}));
  Value patches = sample(channels_last(image), taps);
  if (node.has_input(4)) patches = patches * reshape(node.input(4), joined({points, {1}}));

  const int64_t depth = size_between(w, 1, w.rank());
  const Value y = matmul(reshape(w, {groups, w.dim(0) / groups, depth}),
                         reshape(channels_first(patches), {n, groups, depth, element_count(out)}));
  const Value shaped = reshape(y, joined({{n, w.dim(0)}, out}));
  return node.has_input(3) ? shaped + along(node.input(3), 1, x.rank()) : shaped;
}

RegionPooler::Settings settings_of(const NodeContext& node) {
  return {.bins = {node.count("output_height", 1), node.count("output_width", 1)},
          .ratio = node.integer("sampling_ratio", 0),
          .scale = static_cast<float>(node.real("spatial_scale", 1)),
          .takes_max = node.choice("mode", {"avg", "max"}) == "max",
          .centred = node.opset() >= 16 && node.choice("coordinate_transformation_mode",
                                                       {"half_pixel", "output_half_pixel"}) == "half_pixel"};
}

/// With no `sampling_ratio` it runs on the host, because each region has its own number of sample points.
Value lower_roi_align(const NodeContext& node) {
  const Value& x = node.input_of_rank(0, 4);
  const Size regions = node.input_of_rank(1, 2).dim(0);
  const Shape bins{node.count("output_height", 1), node.count("output_width", 1)};
  const Sizes shape = joined({{regions, x.dim(1)}, bins});
  if (element_count(shape) == 0) return full(x.dtype(), shape, 0);
  require(x.size() > 0, "the image is empty");
  const RegionPooler::Settings how = settings_of(node);
  const Value corners = reshape(cast(node.input(1), DType::f32), {regions, 4});
  const Value owners = wrap_indices(reshape(node.input(2), {regions}), x.dim(0));
  if (const std::optional<RegionPooling> pooling = region_pooling(node, x, corners, owners))
    return cast(channels_first(pooling->averages()), x.dtype());
  node.need_all_values({{x.dtype(), shape}});

  const Tensor boxes = known(corners);
  const std::vector<int64_t> images = known_integers(owners);
  const RegionPooler pooler(known(channels_last(cast(x, DType::f32))), how);
  Tensor pooled(DType::f32, joined({{regions}, bins, {x.dim(1)}}));
  const int64_t each = pooled.size() / regions;
  parallel_for(regions, [&](int64_t i) {
    pooler.pool(images[i], boxes.values<float>().subspan(4 * i, 4),
                pooled.mutable_values<float>().subspan(i * each, each));
  });
  return cast(channels_first(constant(pooled)), x.dtype());
}

}  // namespace

Value sampled_inside(const Value& image, const std::array<Value, 2>& at, double outside) {
  std::vector<std::vector<Tap>> taps;
  std::array<Value, 2> is_inside;
  for (const int axis : {0, 1}) {
    const Value& own = at.at(axis);
    is_inside.at(axis) = equal(own, min(max(own, 0.0), size_as(own.dtype(), image.dim(1 + axis) - 1)));
    taps.push_back(linear_taps(where(is_inside.at(axis), own, like(own, -2))));
  }
  Value blended = sample(image, taps);
  if (outside == 0) return blended;
  return where(unsqueeze(is_inside[0] & is_inside[1], at[0].rank()), blended, like(blended, outside));
}

Value RegionPooling::averages() const {
  const Size regions = first_pixels.size();
  // Along one axis, each point of a bin has two taps. Both results are [regions, bins, taps].
  const auto taps_along = [&](int axis) {
    std::vector<double> points;
    std::vector<double> is_upper;
    for (int64_t tap = 0; tap < 2 * ratio; ++tap) {
      points.push_back(std::floor(static_cast<double>(tap) / 2) + 0.5);
      is_upper.push_back(static_cast<double>(tap % 2));
    }
    const Value bin = lengths.at(axis) / static_cast<double>(bins.at(axis));
    const Value at = starts.at(axis) + along(cast(iota(bins.at(axis)), DType::f32), 1, 3) * bin +
                     numbers(DType::f32, points, {2 * ratio}) * bin / static_cast<double>(ratio);
    // A point up to a pixel outside the map takes the edge, and one further out is 0.
    const Value& size = map_sizes.at(axis);
    const Value is_near = less_equal(like(at, -1), at) & less_equal(at, size);
    const Value inside = where(is_near, min(max(at, 0.0), size - 1), like(at, 0));
    const Value position = floor(inside) + numbers(DType::f32, is_upper, {2 * ratio});
    return Tap{cast(min(position, size - 1), DType::i64), where(is_near, 1 - abs(inside - position), like(at, 0))};
  };
  const auto by_side = [&](const Value& x) { return transposed(reshape(x, {x.size() / 2, 2})); };
  const auto down = [&](const Value& x) { return reshape(by_side(x), {2, 1, regions, bins[0], 1, ratio, 1}); };
  const auto across = [&](const Value& x) { return reshape(by_side(x), {1, 2, regions, 1, bins[1], 1, ratio}); };
  const Tap y = taps_along(0);
  const Tap x = taps_along(1);
  const Value rows = reshape(first_pixels, {regions, 1, 1}) + y.position * cast(map_sizes[1], DType::i64);
  const Sizes taps{4, regions * bins[0] * bins[1], ratio * ratio};
  const Value places = reshape(down(rows) + across(x.position), taps);
  const Value weights = reshape(down(y.weight) * across(x.weight), taps);
  const Value pixels = concat(maps, 0);
  Value points;
  for (int corner = 0; corner < 4; ++corner) {
    const Value term = gather(pixels, pick(places, 0, corner), 0) * unsqueeze(pick(weights, 0, corner), 2);
    points = points ? points + term : term;
  }
  return reshape(mean(points, {1}), {regions, bins[0], bins[1], pixels.dim(1)});
}

std::optional<RegionPooling> RegionPooling::with(const RegionPooling& other, const Value& chosen) const {
  if (bins != other.bins || ratio != other.ratio || maps.front().dim(1) != other.maps.front().dim(1) ||
      !identical(first_pixels.size(), other.first_pixels.size()))
    return std::nullopt;
  RegionPooling both = *this;
  both.maps.insert(both.maps.end(), other.maps.begin(), other.maps.end());
  Size pixels = 0;
  for (const Value& map : maps) pixels += map.dim(0);
  both.first_pixels = where(chosen, other.first_pixels + pixels, first_pixels);
  for (const auto part : {&RegionPooling::starts, &RegionPooling::lengths, &RegionPooling::map_sizes}) {
    for (const int axis : {0, 1})
      (both.*part).at(axis) = where(along(chosen, 0, 3), (other.*part).at(axis), (this->*part).at(axis));
  }
  return both;
}

std::optional<RegionPooling> region_pooling(const NodeContext& node, const Value& x, const Value& boxes,
                                            const Value& images) {
  constexpr int64_t most_points_on_device = 16;
  const RegionPooler::Settings how = settings_of(node);
  if (x.is_constant() || how.takes_max || how.ratio <= 0 || how.ratio > most_points_on_device) return std::nullopt;
  const Value pixels = reshape(channels_last(cast(x, DType::f32)), {x.dim(0) * x.dim(2) * x.dim(3), x.dim(1)});
  RegionPooling pooling{how.bins, how.ratio, {pixels}, images * (x.dim(2) * x.dim(3))};
  for (const int axis : {0, 1}) {
    const auto corner = [&](int first) {
      return along(pick(cast(boxes, DType::f32), 1, first + 1 - axis), 0, 3) * how.scale - (how.centred ? 0.5 : 0);
    };
    const Value& start = pooling.starts.at(axis) = corner(0);
    pooling.lengths.at(axis) = how.centred ? corner(2) - start : max(corner(2) - start, 1.0);
    pooling.map_sizes.at(axis) = size_as(DType::f32, x.dim(2 + axis));
  }
  return pooling;
}

Operators sampling_operators() {
  constexpr std::string_view cropping = "crop_height crop_width plugin_namespace plugin_version";
  constexpr Trait in_f32 = Trait::in_f32;
  return {
      {"AffineGrid", lower_affine_grid, "align_corners", in_f32, {1}},
      {"CropAndResize", lower_crop_and_resize, cropping, in_f32 | Trait::any_domain},
      {"CropAndResizeDynamic", lower_crop_and_resize, cropping, in_f32 | Trait::any_domain},
      {"DeformConv", lower_deform_conv, "dilations group kernel_shape offset_group pads strides",
       in_f32 | Trait::multiplies},
      {"GridSample", lower_grid_sample, "align_corners mode padding_mode", in_f32},
      {"RoiAlign", lower_roi_align,
       "coordinate_transformation_mode mode output_height output_width sampling_ratio spatial_scale",
       Trait::on_host | Trait::pools_regions},
      {"com.microsoft:GridSample", lower_grid_sample, "align_corners mode padding_mode", in_f32},
  };
}

}  // namespace anybatch::onnx
