#include <algorithm>
#include <cmath>

#include "interpreter/bilinear.hpp"
#include "onnx/ops/common.hpp"

// Resizing goes one axis at a time, by gathers with constant indices and weights. Coordinates are computed in f32, as
// in the frameworks that models come from, since the rounding can decide which neighbour is nearest.
namespace anybatch::onnx {
namespace {

struct Settings {
  explicit Settings(const NodeContext& node)
      : mode(node.choice("mode", {"nearest", "linear", "bilinear", "cubic"})),
        transform(node.opset() < 11
                      ? "asymmetric"
                      : node.choice("coordinate_transformation_mode",
                                    {"half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners",
                                     "asymmetric", "tf_half_pixel_for_nn", "tf_crop_and_resize"})),
        rounding(node.opset() < 11
                     ? "legacy"
                     : node.choice("nearest_mode", {"round_prefer_floor", "round_prefer_ceil", "floor", "ceil"})),
        cubic_a(node.real("cubic_coeff_a", -0.75F)),
        extrapolation(node.real("extrapolation_value", 0)),
        antialias(node.flag("antialias")),
        exclude_outside(node.flag("exclude_outside")) {}

  bool crops() const { return transform == "tf_crop_and_resize"; }

  std::string_view mode;
  std::string_view transform;
  std::string_view rounding;
  double cubic_a;
  double extrapolation;
  bool antialias;
  bool exclude_outside;
};

struct Axis {
  int index;
  int64_t from;
  int64_t to = 0;
  float scale = 1;
  float crop_start = 0;
  float crop_end = 1;
};

/// Where in the input each position of the output lies.
std::vector<float> sources_of(const Axis& axis, std::string_view transform) {
  const auto from = static_cast<float>(axis.from);
  const auto to = static_cast<float>(axis.to);
  const auto source = [&](float x) {
    if (transform == "asymmetric") return x / axis.scale;
    if (transform == "tf_half_pixel_for_nn") return (x + 0.5F) / axis.scale;
    if (transform == "align_corners") return axis.to == 1 ? 0 : x * (from - 1) / (to - 1);
    if (transform == "tf_crop_and_resize") {
      if (axis.to == 1) return 0.5F * (axis.crop_start + axis.crop_end) * (from - 1);
      return axis.crop_start * (from - 1) + x * (axis.crop_end - axis.crop_start) * (from - 1) / (to - 1);
    }
    if (transform == "pytorch_half_pixel" && axis.to == 1) return 0.0F;
    if (transform != "half_pixel_symmetric") return (x + 0.5F) / axis.scale - 0.5F;
    return static_cast<float>(from / 2 * (1 - to / (axis.scale * from)) + (x + 0.5) / axis.scale - 0.5);
  };
  std::vector<float> sources(axis.to);
  for (int64_t i = 0; i < axis.to; ++i) sources[i] = source(static_cast<float>(i));
  return sources;
}

/// Clamps a position to the axis. NaN, which a crop box may hold, gives 0.
double within(double position, int64_t size) {
  return position > 0 ? std::min(position, static_cast<double>(size - 1)) : 0;
}

/// Each element `times` over along each axis, in one copy.
Value with_elements_repeated(const Value& x, const Shape& times) {
  Shape single;
  Shape copies;
  Shape result;
  for (int axis = 0; axis < x.rank(); ++axis) {
    single.push_back(x.dim(axis));
    copies.push_back(x.dim(axis));
    result.push_back(x.dim(axis) * times[axis]);
    if (times[axis] == 1) continue;
    single.push_back(1);
    copies.push_back(times[axis]);
  }
  return reshape(broadcast_to(reshape(x, single), copies), result);
}

/// If the axis only repeats its elements, that is recorded in `repeats_left`, so that one copy serves all such axes.
Value nearest(const Value& x, const Axis& axis, const std::vector<float>& sources, std::string_view rounding,
              Shape& repeats_left) {
  if (rounding == "legacy") rounding = axis.scale < 1 ? "ceil" : "floor";
  const int64_t times = axis.to / axis.from;
  bool repeats = axis.to == times * axis.from;
  std::vector<int64_t> taken;
  for (const double computed : sources) {
    // An exact half may have come out a little to either side. This is ONNX Runtime's margin.
    const double half = std::floor(computed) + 0.5;
    const double source = std::abs(computed - half) <= 1e-6 ? half : computed;
    const double rounded = rounding == "floor"               ? std::floor(source)
                           : rounding == "ceil"              ? std::ceil(source)
                           : rounding == "round_prefer_ceil" ? std::floor(source + 0.5)
                                                             : std::ceil(source - 0.5);
    const auto position = static_cast<int64_t>(within(rounded, axis.from));
    repeats = repeats && position == std::ssize(taken) / times;
    taken.push_back(position);
  }
  if (!repeats) return gather(x, integers(taken), axis.index);
  repeats_left[axis.index] = times;
  return x;
}

double filter_weight(const Settings& settings, double distance) {
  const double d = std::abs(distance);
  if (settings.mode != "cubic") return std::max(1 - d, 0.0);
  const double a = settings.cubic_a;
  return d <= 1 ? ((a + 2) * d - (a + 3)) * d * d + 1 : d < 2 ? a * (((d - 5) * d + 8) * d - 4) : 0;
}

/// The inputs that each output blends along one axis, and their weights. Both are [taps, outputs].
struct Taps {
  int axis;
  Value positions;
  Value weights;
};

Taps taps_of(const Axis& axis, const std::vector<float>& sources, const Settings& settings, DType dtype) {
  // Antialiasing stretches the filter when shrinking, so that every input counts.
  const double stretch = settings.antialias ? std::max(1.0 / axis.scale, 1.0) : 1;
  const auto reach = static_cast<int64_t>(std::ceil((settings.mode == "cubic" ? 2 : 1) * stretch));
  const Shape table{2 * reach, axis.to};
  std::vector<double> positions(element_count(table));
  std::vector<double> weights(positions.size());
  for (int64_t i = 0; i < axis.to; ++i) {
    const double source = settings.crops() ? within(sources[i], axis.from) : sources[i];
    double total = 0;
    for (int64_t tap = 0; tap < table[0]; ++tap) {
      const double position = std::floor(source) + static_cast<double>(tap + 1 - reach);
      const bool excluded = settings.exclude_outside && position != within(position, axis.from);
      positions[tap * axis.to + i] = within(position, axis.from);
      total += weights[tap * axis.to + i] = excluded ? 0 : filter_weight(settings, (position - source) / stretch);
    }
    for (int64_t tap = 0; tap < table[0] && total != 0; ++tap) weights[tap * axis.to + i] /= total;
  }
  return {axis.index, numbers(DType::i64, positions, table), numbers(dtype, weights, table)};
}

Value interpolated(const Value& x, const Taps& taps) {
  const Value factors = reshape(taps.weights, joined({taps.weights.shape(), Shape(x.rank() - 1 - taps.axis, 1)}));
  if (factors.dim(0) > 4) return pick(sum(gather(x, taps.positions, taps.axis) * factors, {taps.axis}), taps.axis, 0);
  Value total;
  for (int64_t tap = 0; tap < factors.dim(0); ++tap) {
    const Value term = gather(x, pick(taps.positions, 0, tap), taps.axis) * pick(factors, 0, tap);
    total = total ? total + term : term;
  }
  return total;
}

Value interpolated(Value x, const std::vector<Taps>& axes, const Shape& shape) {
  const auto has_two = [](const Taps& taps) { return taps.positions.dim(0) == 2; };
  if (x.constant() != nullptr && x.dtype() == DType::f32 && axes.size() == 2 && axes[1].axis == axes[0].axis + 1 &&
      std::ranges::all_of(axes, has_two)) {
    const auto tensors = [](const Taps& taps) {
      return BilinearTaps{*taps.positions.constant(), *taps.weights.constant()};
    };
    return constant(bilinear(*x.constant(), axes[0].axis, tensors(axes[0]), tensors(axes[1]), shape));
  }
  for (const Taps& taps : axes) x = interpolated(x, taps);
  return x;
}

Value inside_mask(const Axis& axis, const std::vector<float>& sources, int rank) {
  std::vector<double> inside;
  inside.reserve(sources.size());
  for (const float source : sources) inside.push_back(source == within(source, axis.from) ? 1 : 0);
  return along(numbers(DType::boolean, inside, {axis.to}), axis.index, rank);
}

Value resized(const Value& given, std::vector<Axis> axes, const Settings& settings) {
  const auto unchanged = [&](const Axis& axis) {
    return axis.from == axis.to && (settings.crops() ? axis.crop_start == 0 && axis.crop_end == 1 : axis.scale == 1);
  };
  // ONNX Runtime and PyTorch copy a tensor whose shape stays, whatever the scales.
  if (!settings.crops() && std::ranges::all_of(axes, [](const Axis& axis) { return axis.from == axis.to; }))
    return given;
  std::erase_if(axes, unchanged);
  Shape shape = given.shape();
  for (const Axis& axis : axes) shape[axis.index] = axis.to;
  if (element_count(shape) == 0) return full(given.dtype(), shape, 0);
  require(given.size() > 0, "an empty tensor cannot be enlarged");

  const bool blends = settings.mode != "nearest";
  require(!blends || given.dtype() != DType::boolean, "booleans cannot be interpolated");
  Value x = !blends ? given : is_float(given.dtype()) ? widened(given) : cast(given, DType::f32);
  Value inside;
  Shape repeats(x.rank(), 1);
  std::vector<Taps> taps;
  for (const Axis& axis : axes) {
    const std::vector<float> sources = sources_of(axis, settings.transform);
    if (blends) {
      taps.push_back(taps_of(axis, sources, settings, x.dtype()));
    } else {
      x = nearest(x, axis, sources, settings.rounding, repeats);
    }
    if (!settings.crops()) continue;
    const Value mask = inside_mask(axis, sources, x.rank());
    if (!is_all(mask, 1)) inside = inside ? inside & mask : mask;
  }
  x = blends ? interpolated(x, taps, shape) : with_elements_repeated(x, repeats);
  if (inside) x = where(inside, x, like(x, settings.extrapolation));
  if (!blends || is_float(given.dtype())) return cast(x, given.dtype());
  return size_of(given.dtype()) <= 2 ? saturate(x, given.dtype()) : cast(round(x), given.dtype());
}

void apply_scales(std::vector<Axis>& axes, const std::vector<double>& scales) {
  require(scales.size() == axes.size(), "it needs a scale or a size for each axis");
  for (std::size_t i = 0; i < axes.size(); ++i) {
    axes[i].scale = static_cast<float>(scales[i]);
    const float length = axes[i].scale * static_cast<float>(axes[i].from);
    if (std::isnan(length) || scales[i] <= 0 || length > max_elements)
      throw invalid("a scale of {} is out of range", scales[i]);
    axes[i].to = static_cast<int64_t>(length);
  }
}

void apply_sizes(std::vector<Axis>& axes, const Shape& sizes, std::string_view policy) {
  require(sizes.size() == axes.size(), "it needs a scale or a size for each axis");
  element_count(sizes);
  for (std::size_t i = 0; i < axes.size(); ++i) {
    axes[i].to = sizes[i];
    axes[i].scale = axes[i].from == 0 ? 1 : static_cast<float>(sizes[i]) / static_cast<float>(axes[i].from);
  }
  if (policy == "stretch" || axes.empty()) return;
  const auto [least, most] = std::ranges::minmax(axes, {}, &Axis::scale);
  for (Axis& axis : axes) {
    axis.scale = policy == "not_larger" ? least.scale : most.scale;
    axis.to = std::llround(axis.scale * static_cast<float>(axis.from));
  }
}

Value lower_resize(const NodeContext& node) {
  const Value& x = node.input(0);
  const Settings settings(node);
  std::vector<Axis> axes;
  for (const int axis : node.has("axes") ? checked_axes(node.integers("axes"), x.rank()) : axis_range(0, x.rank())) {
    axes.push_back({axis, x.dim(axis)});
  }
  if (node.has_input(3) && node.input(3).size() > 0) {
    apply_sizes(axes, node.known_integers(3),
                node.choice("keep_aspect_ratio_policy", {"stretch", "not_larger", "not_smaller"}));
  } else {
    apply_scales(axes, node.has("scales") ? node.reals("scales") : node.known_reals(node.input_count() == 2 ? 1 : 2));
  }
  if (settings.crops() && node.has_input(1) && node.input(1).size() > 0) {
    const std::vector<double> box = node.known_reals(1);
    require(box.size() == 2 * axes.size(), "roi needs a start and an end for each axis");
    for (std::size_t i = 0; i < axes.size(); ++i) {
      axes[i].crop_start = static_cast<float>(box[i]);
      axes[i].crop_end = static_cast<float>(box[axes.size() + i]);
    }
  }
  return resized(x, std::move(axes), settings);
}

}  // namespace

Operators resize_operators() {
  return {
      {"Resize",
       lower_resize,
       "antialias axes coordinate_transformation_mode cubic_coeff_a exclude_outside extrapolation_value "
       "keep_aspect_ratio_policy mode nearest_mode",
       Trait::none,
       {1, 2, 3}},
      {"Upsample", lower_resize, "mode scales", Trait::none, {1}},
  };
}

}  // namespace anybatch::onnx
