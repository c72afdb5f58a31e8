#include "builder/lazy_constants.hpp"
#include "onnx/ops/quantized.hpp"
#include "onnx/ops/windows.hpp"

namespace anybatch::onnx {
namespace {

/// Adds input 2, if there is one, to a channels-last result.
Value with_bias(const NodeContext& node, const Value& y) {
  return node.has_input(2) ? y + reshape(widened(node.input(2)), {y.dim(-1)}) : y;
}

Value lower_conv(const NodeContext& node) {
  if (const std::optional<Value> integer = convolution_of_dequantized(node)) return *integer;
  const Value& x = node.input(0);
  const Geometry geometry = geometry_of(node, sizes(x, 2, x.rank()), kernel_of(node, node.input(1)));
  const Value weights = node.prepared({1}, [&] { return widened(channels_last(node.input(1))); });
  const Value y = convolve(channels_last(widened(x)), weights, geometry, node.count("group", 1));
  return channels_first(cast(with_bias(node, y), x.dtype()));
}

/// The outputs of a transposed convolution whose positions are equal modulo the stride are a plain convolution of the
/// input. This gives the weights of all those phases at once: [groups * phases * k / groups, taps..., c / groups].
Value phase_weights(Value weights, const Geometry& geometry, int64_t groups) {
  const int rank = geometry.rank();
  Sizes split_shape{groups, weights.dim(0) / groups, weights.dim(1)};
  Sizes taps;
  Axes phase_axes;
  Axes tap_axes;
  for (int i = 0; i < rank; ++i) {
    const Window& window = geometry.windows[i];
    Sizes dilated = weights.shape();
    dilated[2 + i] *= window.dilation;
    weights = reshape(pad_axis(unsqueeze(weights, 3 + i), 3 + i, 0, window.dilation - 1), dilated);
    taps.push_back(ceil_div(extent(window), window.stride));
    weights = pad_axis(weights, 2 + i, 0, taps[i] * window.stride - dilated[2 + i]);
    split_shape.insert(split_shape.end(), {taps[i], window.stride});
    tap_axes.push_back(3 + 2 * i);
    phase_axes.push_back(4 + 2 * i);
  }
  weights = reshape(weights, split_shape);
  for (const int axis : tap_axes) weights = reversed(weights, axis);
  Axes order{0};
  for (const Axes& axes : {phase_axes, Axes{2}, tap_axes, Axes{1}}) order.insert(order.end(), axes.begin(), axes.end());
  weights = permute(weights, order);
  return reshape(weights, joined({{size_between(weights, 0, rank + 2)}, taps, {weights.dim(-1)}}));
}

/// What to cut from each end of a transposed convolution's full result. A negative amount adds zeros.
Geometry crops_of(const NodeContext& node, const Sizes& image, const Sizes& kernel) {
  Geometry crops = explicit_geometry(node, kernel);
  const Sizes extra = node.integers("output_padding", Sizes(kernel.size(), 0));
  const Sizes asked = node.integers("output_shape");
  const std::string_view mode = node.choice("auto_pad", {"NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER"});
  element_count(extra);
  element_count(asked);
  for (std::size_t i = 0; i < kernel.size(); ++i) {
    const Window& window = crops.windows[i];
    if (!asked.empty() || mode.starts_with("SAME")) {
      const Size length = asked.empty() ? image[i] * window.stride : asked.at(asked.size() - kernel.size() + i);
      const Size total = (image[i] - 1) * window.stride + extent(window) + extra.at(i) - length;
      crops.before[i] = std::max<Size>(mode == "SAME_UPPER" ? total / 2 : total - total / 2, 0);
      crops.after[i] = total - crops.before[i];
    }
    crops.after[i] -= extra.at(i);
  }
  return crops;
}

/// [n, positions..., groups, phases..., k / groups] to [n, lengths..., k], where each position is followed by its
/// phases and the first `crops` are dropped.
Value interleaved(const Value& phases, Sizes crops, const Sizes& lengths) {
  const int rank = static_cast<int>(lengths.size());
  const Sizes steps = dense_strides(phases.shape());
  op::View view{{phases.dim(0)}, {steps[0]}};
  Sizes shape{phases.dim(0)};
  const auto add_axis = [&](Size size, Size step) {
    view.shape.push_back(size);
    view.strides.push_back(step);
  };
  for (int i = 0; i < rank; ++i) {
    const int64_t stride = phases.dim(rank + 2 + i);
    const Size to_next_position = steps[1 + i];
    const Size to_next_phase = steps[rank + 2 + i];
    // The usual crops, of whole or half strides, are part of this view and so need no copy of their own.
    const bool crops_here = !crops[i].is_free() && crops[i] >= 0 && 2 * crops[i] % stride == 0 && lengths[i] > 0 &&
                            known_divisor(lengths[i]) % stride == 0 &&
                            crops[i] + lengths[i] <= phases.dim(1 + i) * stride;
    const Size crop = crops_here ? std::exchange(crops[i], 0) : Size();
    const Size half = crop % stride;
    shape.push_back(crops_here ? lengths[i] : phases.dim(1 + i) * stride);
    view.offset += crop / stride * to_next_position + half * to_next_phase;
    add_axis(shape.back() / stride, to_next_position);
    if (half > 0) add_axis(2, to_next_position - half * to_next_phase);
    add_axis(stride - half, to_next_phase);
  }
  add_axis(phases.dim(rank + 1), steps[rank + 1]);
  add_axis(phases.dim(-1), 1);
  shape.push_back(phases.dim(rank + 1) * phases.dim(-1));
  Value y = reshape(apply(view, {phases}), shape);
  for (int i = 0; i < rank; ++i) y = pad_axis(y, 1 + i, -crops[i], crops[i] + lengths[i] - y.dim(1 + i));
  return y;
}

Value lower_conv_transpose(const NodeContext& node) {
  const Value& x = node.input(0);
  const Value& w = node.input_of_rank(1, x.rank());
  const int64_t groups = node.count("group", 1);
  const Geometry crops = crops_of(node, sizes(x, 2, x.rank()), kernel_of(node, w));
  const int rank = crops.rank();
  require(w.dim(0) == x.dim(1) && w.dim(0) % groups == 0, "the weights do not fit the input's channels");
  const auto by_phase = [crops, groups](const Value& filters) { return phase_weights(filters, crops, groups); };
  const Value weights =
      w.lazy() ? widened(node.lazily({1}, by_phase(input(w.type())).type(), [=] { return by_phase(made(w)); }))
               : node.prepared({1}, [&] { return by_phase(widened(w)); });

  Geometry every_overlap;
  Sizes strides;
  for (int i = 0; i < rank; ++i) {
    every_overlap.windows.push_back({weights.dim(1 + i)});
    every_overlap.before.push_back(weights.dim(1 + i) - 1);
    strides.push_back(crops.windows[i].stride);
  }
  every_overlap.after = every_overlap.before;
  const Value phases = convolve(channels_last(widened(x)), weights, every_overlap, groups);

  Sizes lengths;
  for (int i = 0; i < rank; ++i)
    lengths.push_back((x.dim(2 + i) - 1) * strides[i] + extent(crops.windows[i]) - crops.before[i] - crops.after[i]);
  const Value y = interleaved(reshape(phases, joined({sizes(phases, 0, rank + 1), {groups}, strides, {w.dim(1)}})),
                              crops.before, lengths);
  return channels_first(cast(with_bias(node, y), x.dtype()));
}

Operands lower_causal_conv(const NodeContext& node) {
  const Value& x = node.input_of_rank(0, 3);
  const Value& w = node.input_of_rank(1, 3);
  const Window window{w.dim(2), 1, node.count("dilation", 1)};
  const int64_t history = extent(window) - 1;
  require(x.dim(1) > 0 && window.size > 0, "it needs a channel and a kernel");
  const Value all = node.has_input(3) ? concat({node.input(3), x}, 2) : pad_axis(x, 2, history, 0);
  require(all.dim(2) == history + x.dim(2), "the past state has the wrong length");
  if (x.size() == 0) return {x, all};
  const Value y = with_bias(node, convolve(channels_last(all), channels_last(w), {{window}, {0}, {0}}, x.dim(1)));
  const bool plain = node.choice("activation", {"none", "silu", "swish"}) == "none";
  return {channels_first(plain ? y : y * sigmoid(y)), pad_axis(all, 2, -x.dim(2), 0)};
}

/// Col2Im: adds each column's block back at the place in the image that it was taken from.
Value lower_col2im(const NodeContext& node) {
  const Value& columns = node.input_of_rank(0, 3);
  const Sizes image = node.known_integers(1);
  const Geometry geometry = geometry_of(node, image, node.known_integers(2));
  const int64_t pixels = element_count(image);
  const int64_t block = element_count(geometry.kernel());
  const Value spare_row = reshape(integers({pixels}), {});  // Absorbs the updates that fall on the padding.
  const Value targets =
      sliding_windows(geometry.padded(reshape(iota(pixels), image), 0, spare_row), 0, geometry.windows);
  const int64_t planes = columns.dim(0) * (columns.dim(1) / block);
  const Value updates = permute(reshape(columns, {planes, block, targets.size() / block}), {2, 1, 0});
  const Value sums = apply(op::Scatter{.replace = false},
                           {full(columns.dtype(), {pixels + 1, planes}, 0), reshape(targets, {targets.size()}),
                            reshape(updates, {targets.size(), planes})});
  return reshape(transposed(slice(sums, 0, 0, pixels)), joined({{columns.dim(0), columns.dim(1) / block}, image}));
}

}  // namespace

Operators convolution_operators() {
  return {
      {"CausalConvWithState", lower_causal_conv, "activation dilation", Trait::in_f32 | Trait::multiplies},
      {"Col2Im", lower_col2im, "dilations pads strides", Trait::in_f32, {1, 2}},
      {"Conv",
       lower_conv,
       "auto_pad dilations group kernel_shape pads strides",
       Trait::multiplies,
       {},
       convolution_work<1>},
      {"ConvTranspose",
       lower_conv_transpose,
       "auto_pad dilations group kernel_shape output_padding output_shape pads strides",
       Trait::multiplies,
       {},
       convolution_work<1>},
  };
}

}  // namespace anybatch::onnx
