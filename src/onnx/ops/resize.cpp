#include <algorithm>
#include <cmath>

#include "interpreter/bilinear.hpp"
#include "onnx/ops/common.hpp"

// Resizing goes one axis at a time, by gathers with tables of indices and weights. Coordinates are computed in f32, as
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
  Size from;
  Size to = 0;
  std::optional<float> given_scale;
  float crop_start = 0;
  float crop_end = 1;

  float scale() const { return given_scale ? *given_scale : static_cast<float>(to) / static_cast<float>(from); }
  bool is_free() const { return from.is_free() || to.is_free(); }
};

/// Numbers that follow from the sizes of an axis, which `compute` is given once they are known.
Value table_for(const Axis& axis, const Type& type, const std::function<std::vector<double>(const Axis&)>& compute) {
  const auto fill = [compute, dtype = type.dtype, axis](const Shape& sizes) {
    Axis sized = axis;
    sized.from = sizes[0];
    sized.to = sizes[1];
    return *numbers(dtype, compute(sized), {sizes.begin() + 2, sizes.end()}).constant();
  };
  return table(type, joined({{axis.from, axis.to}, type.shape}), fill);
}

/// Where in the input each position of the output lies.
std::vector<float> sources_of(const Axis& axis, std::string_view transform) {
  const auto from = static_cast<float>(axis.from);
  const auto to = static_cast<float>(axis.to);
  const float scale = axis.scale();
  const auto source = [&](float x) {
    if (transform == "asymmetric") return x / scale;
    if (transform == "tf_half_pixel_for_nn") return (x + 0.5F) / scale;
    if (transform == "align_corners") return axis.to == 1 ? 0 : x * (from - 1) / (to - 1);
    if (transform == "tf_crop_and_resize") {
      if (axis.to == 1) return 0.5F * (axis.crop_start + axis.crop_end) * (from - 1);
      return axis.crop_start * (from - 1) + x * (axis.crop_end - axis.crop_start) * (from - 1) / (to - 1);
    }
    if (transform == "pytorch_half_pixel" && axis.to == 1) return 0.0F;
    if (transform != "half_pixel_symmetric") return (x + 0.5F) / scale - 0.5F;
    return static_cast<float>(from / 2 * (1 - to / (scale * from)) + (x + 0.5) / scale - 0.5);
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
  Sizes single;
  Sizes copies;
  Sizes result;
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

std::vector<double> nearest_positions(const Axis& axis, const Settings& settings) {
  const std::string_view rounding = settings.rounding != "legacy" ? settings.rounding
                                    : axis.scale() < 1            ? "ceil"
                                                                  : "floor";
  std::vector<double> taken;
  for (const double computed : sources_of(axis, settings.transform)) {
    // An exact half may have come out a little to either side. This is ONNX Runtime's margin.
    const double half = std::floor(computed) + 0.5;
    const double source = std::abs(computed - half) <= 1e-6 ? half : computed;
    const double rounded = rounding == "floor"               ? std::floor(source)
                           : rounding == "ceil"              ? std::ceil(source)
                           : rounding == "round_prefer_ceil" ? std::floor(source + 0.5)
                                                             : std::ceil(source - 0.5);
    taken.push_back(within(rounded, axis.from));
  }
  return taken;
}

/// How many times over the nearest neighbours repeat each element, or 0 if they do anything else.
int64_t repeats_along(Axis axis, const Settings& settings) {
  const Size times = formal_quotient(axis.to, axis.from);
  if (times.is_free() || !identical(axis.to, times * axis.from)) return 0;
  if (axis.is_free()) {
    // With a whole scale, the pattern is the same at every size, unless it is stretched from corner to corner.
    const bool is_whole = !axis.given_scale || *axis.given_scale == static_cast<float>(times);
    if (!is_whole || settings.crops() || settings.transform == "align_corners") return 0;
    axis.from = 4;
    axis.to = axis.from * times.number();
  }
  const std::vector<double> taken = nearest_positions(axis, settings);
  for (int64_t i = 0; i < std::ssize(taken); ++i) {
    if (static_cast<int64_t>(taken[i]) != i / times.number()) return 0;
  }
  return times;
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

/// The positions of the taps, and their weights.
std::array<std::vector<double>, 2> filter_of(const Axis& axis, const Settings& settings, double stretch, int64_t taps) {
  const std::vector<float> sources = sources_of(axis, settings.transform);
  const int64_t outputs = axis.to;
  const int64_t reach = taps / 2;
  std::vector<double> positions(element_count(Shape{taps, outputs}));
  std::vector<double> weights(positions.size());
  for (int64_t i = 0; i < outputs; ++i) {
    const double source = settings.crops() ? within(sources[i], axis.from) : sources[i];
    double total = 0;
    for (int64_t tap = 0; tap < taps; ++tap) {
      const double position = std::floor(source) + static_cast<double>(tap + 1 - reach);
      const bool excluded = settings.exclude_outside && position != within(position, axis.from);
      positions[tap * outputs + i] = within(position, axis.from);
      total += weights[tap * outputs + i] = excluded ? 0 : filter_weight(settings, (position - source) / stretch);
    }
    for (int64_t tap = 0; tap < taps && total != 0; ++tap) weights[tap * outputs + i] /= total;
  }
  return {std::move(positions), std::move(weights)};
}

Taps taps_of(const Axis& axis, const Settings& settings, DType dtype) {
  // Antialiasing stretches the filter when shrinking, so that every input counts.
  const double stretch = settings.antialias ? std::max(1.0 / axis.scale(), 1.0) : 1;
  const int64_t taps = 2 * static_cast<int64_t>(std::ceil((settings.mode == "cubic" ? 2 : 1) * stretch));
  const auto part = [&](int i, DType type) {
    return table_for(axis, {type, {taps, axis.to}},
                     [=](const Axis& sized) { return filter_of(sized, settings, stretch, taps).at(i); });
  };
  return {axis.index, part(0, DType::i64), part(1, dtype)};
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

Value interpolated(Value x, const std::vector<Taps>& axes, const Sizes& shape) {
  const auto has_two = [](const Taps& taps) { return taps.positions.constant() && taps.positions.dim(0) == 2; };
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

Value inside_mask(const Axis& axis, std::string_view transform, int rank) {
  const auto compute = [transform](const Axis& sized) {
    std::vector<double> inside;
    for (const float source : sources_of(sized, transform))
      inside.push_back(source == within(source, sized.from) ? 1 : 0);
    return inside;
  };
  return along(table_for(axis, {DType::boolean, {axis.to}}, compute), axis.index, rank);
}

Value resized(const Value& given, std::vector<Axis> axes, const Settings& settings) {
  const auto unchanged = [&](const Axis& axis) {
    return axis.from == axis.to &&
           (settings.crops() ? axis.crop_start == 0 && axis.crop_end == 1 : axis.given_scale.value_or(1) == 1);
  };
  // ONNX Runtime and PyTorch copy a tensor whose shape stays, whatever the scales.
  if (!settings.crops() && std::ranges::all_of(axes, [](const Axis& axis) { return axis.from == axis.to; }))
    return given;
  std::erase_if(axes, unchanged);
  Sizes shape = given.shape();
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
    if (blends) {
      taps.push_back(taps_of(axis, settings, x.dtype()));
    } else if (const int64_t times = repeats_along(axis, settings); times > 0) {
      repeats[axis.index] = times;  // One copy serves all such axes.
    } else {
      const auto compute = [settings](const Axis& sized) { return nearest_positions(sized, settings); };
      x = gather(x, table_for(axis, {DType::i64, {axis.to}}, compute), axis.index);
    }
    if (!settings.crops()) continue;
    const Value mask = inside_mask(axis, settings.transform, x.rank());
    if (!is_all(mask, 1)) inside = inside ? inside & mask : mask;
  }
  x = blends ? interpolated(x, taps, shape) : with_elements_repeated(x, repeats);
  if (inside) x = where(inside, x, like(x, settings.extrapolation));
  if (!blends || is_float(given.dtype())) return cast(x, given.dtype());
  return size_of(given.dtype()) <= 2 ? saturate(x, given.dtype()) : cast(round(x), given.dtype());
}

/// The product in f32, rounded down.
Size scaled(Size size, float scale) {
  // A size stays free if the scale stands for a fraction, such as 2, 1.5 or 1/300, and rounding cannot take the product
  // across a whole number: down from it, because the scale is hardly too small, or up to it, because it is not too
  // large.
  constexpr int64_t most_divisor = 1024;
  for (int64_t divisor = 1; size.is_free() && divisor <= most_divisor && scale <= 0x1p24F; ++divisor) {
    const double near = double{scale} * static_cast<double>(divisor);
    const double whole = std::round(near);
    if (whole == 0 || near < whole * (1 - 0x1p-25) || near > whole * (1 + 0x1p-24)) continue;
    const Size product = size * static_cast<int64_t>(whole);
    if (product <= (near == whole ? 1 << 24 : 1 << 22)) return product / divisor;
    break;
  }
  const float length = scale * static_cast<float>(size);
  if (std::isnan(length) || length > max_elements) throw invalid("a scale of {} is out of range", scale);
  return static_cast<int64_t>(length);
}

void apply_scales(std::vector<Axis>& axes, const std::vector<double>& scales) {
  require(scales.size() == axes.size(), "it needs a scale or a size for each axis");
  for (std::size_t i = 0; i < axes.size(); ++i) {
    if (scales[i] <= 0) throw invalid("a scale of {} is out of range", scales[i]);
    axes[i].given_scale = static_cast<float>(scales[i]);
    axes[i].to = scaled(axes[i].from, static_cast<float>(scales[i]));
  }
}

void apply_sizes(std::vector<Axis>& axes, const Sizes& sizes, std::string_view policy) {
  require(sizes.size() == axes.size(), "it needs a scale or a size for each axis");
  element_count(sizes);
  for (std::size_t i = 0; i < axes.size(); ++i) {
    axes[i].to = sizes[i];
    if (axes[i].from == 0) axes[i].given_scale = 1;
  }
  if (policy == "stretch" || axes.empty()) return;
  const auto [least, most] = std::ranges::minmax(axes, {}, &Axis::scale);
  for (Axis& axis : axes) {
    axis.given_scale = (policy == "not_larger" ? least : most).scale();
    axis.to = std::llround(axis.scale() * static_cast<float>(axis.from));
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
    apply_sizes(axes, node.known_sizes(3),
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
