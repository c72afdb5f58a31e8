#include <numeric>

#include "builder/build.hpp"
#include "passes/passes.hpp"
#include "passes/weights.hpp"
#include "passes/wide_channels.hpp"

namespace anybatch {
namespace {

/// [n, h, w, c], grown with zeros to whole blocks, as [n, h / block[0], w / block[1], block[0] * block[1] * channels].
Value space_to_depth(const Value& x, const std::array<Size, 2>& before, const std::array<Size, 2>& blocks,
                     const std::array<int64_t, 2>& block, Size channels) {
  Sizes after{0, 0, 0, channels - x.dim(3)};
  std::array<Size, 2> grown = blocks;
  for (int axis = 0; axis < 2; ++axis) {
    // Whether a free size is padded or cropped would depend on its remainder, so it is padded by a spare block.
    if (blocks.at(axis).is_free()) grown.at(axis) += 1;
    after[axis + 1] = grown.at(axis) * block.at(axis) - before.at(axis) - x.dim(axis + 1);
  }
  const Value padded = pad(x, {0, before[0], before[1], 0}, after, literal(x.dtype(), 0));
  const Value all = reshape(padded, {x.dim(0), grown[0], block[0], grown[1], block[1], channels});
  const Value split = slice(slice(all, 1, 0, blocks[0]), 3, 0, blocks[1]);
  return reshape(permute(split, {0, 1, 3, 2, 4, 5}), {x.dim(0), blocks[0], blocks[1], block[0] * block[1] * channels});
}

/// Rewrites a strided convolution of few channels (a network's stem) as space-to-depth and a convolution of stride 1.
/// That fills the aligned K with real pixels, where padding the channels would fill it with zeros.
Value over_blocks(const Value& old, const Value& image, const Value& weights, int64_t multiple) {
  const op::Conv& geometry = *old.as<op::Conv>();
  const int64_t block_size = geometry.stride[0] * geometry.stride[1];
  const Size channels = round_up(image.dim(3), multiple / std::gcd(multiple, block_size));
  const std::array taps{ceil_div(weights.dim(1), geometry.stride[0]), ceil_div(weights.dim(2), geometry.stride[1])};
  const std::array blocks{old.dim(1) + taps[0] - 1, old.dim(2) + taps[1] - 1};
  return apply(op::Conv{.arithmetic = geometry.arithmetic},
               {space_to_depth(image, geometry.pad_before, blocks, geometry.stride, channels),
                space_to_depth(weights, {0, 0}, taps, geometry.stride, channels)});
}

/// Whether all that follows a value's own elementwise work is a transpose or the like, which copies it anyway.
bool is_only_rearranged(Value value, const ValueMap<std::vector<Value>>& users) {
  while (users.at(value).size() == 1) {
    value = Value(users.at(value).front());
    if (value.as<op::Map>() == nullptr && !is_reshape(value)) return value.as<op::View>() != nullptr;
  }
  return false;
}

/// Results whose rows are not 16-byte aligned, such as a detector's 255 columns, are stored five times as slowly. So
/// where a copy follows anyway, N is padded with zero filters, and the copy drops their results.
Graph with_aligned_filters(const Graph& graph, const Target& target) {
  constexpr int64_t fewest_pixels = 64;
  const ValueMap<std::vector<Value>> users = users_of(graph);
  return rewrite(graph, [&](const Value& old, std::vector<Value> operands) {
    const auto* conv = old.as<op::Conv>();
    const Size spare = conv != nullptr ? round_up(old.dim(3), ceil_div(target.row_alignment, 4)) - old.dim(3) : Size();
    if (spare == 0 || conv->groups > 1 || tends_to_exceed(fewest_pixels * old.dim(3), old.size()) ||
        !is_only_rearranged(old, users) || is_coded(operands[1]))
      return apply(old.op(), std::move(operands));
    const Value weights = pad(operands[1], {0, 0, 0, 0}, {spare, 0, 0, 0}, literal(operands[1].dtype(), 0));
    const Value wider = apply(old.op(), {operands[0], weights});
    wider.label("", old.origin());
    return slice(wider, 3, 0, old.dim(3));
  });
}

/// The input channels that the tensor cores need for a convolution, or 0 if they do not run it.
int64_t width_on_tensor_cores(const Value& value, const Target& target) {
  const int64_t bytes = tensor_core_bytes(value, target);
  if (bytes == 0 || value.as<op::Conv>()->groups > 1 || is_coded(value.operand(1))) return 0;
  return round_up(value.operand(1).dim(3), ceil_div(target.row_alignment, bytes));
}

}  // namespace

Graph with_aligned_channels(const Graph& graph, const Target& target) {
  const Graph wide = with_wide_channels(graph, [&](const Value& conv) { return width_on_tensor_cores(conv, target); });
  return rewrite(with_aligned_filters(wide, target), [&](const Value& old, std::vector<Value> operands) {
    const auto* conv = old.as<op::Conv>();
    if (conv == nullptr || conv->groups > 1 || is_coded(operands[1])) return apply(old.op(), std::move(operands));
    const int64_t bytes = tensor_core_bytes(old, target);
    const bool on_tensor_cores = bytes > 0;
    const int64_t multiple = ceil_div(target.row_alignment, on_tensor_cores ? bytes : 4);
    const Size channels = operands[0].dim(3);
    // Padding costs a copy and arithmetic on zeros, so it pays only where loads dominate the work.
    if (!on_tensor_cores && channels != multiple - 1) return apply(old.op(), std::move(operands));
    const bool windows_cover_blocks = operands[1].dim(1) >= conv->stride[0] && operands[1].dim(2) >= conv->stride[1];
    if (on_tensor_cores && channels < multiple && conv->stride[0] * conv->stride[1] > 1 && windows_cover_blocks &&
        conv->dilation[0] * conv->dilation[1] == 1) {
      return over_blocks(old, operands[0], operands[1], std::max<int64_t>(multiple, 16));
    }
    for (Value& x : operands)
      x = pad(x, {0, 0, 0, 0}, {0, 0, 0, round_up(channels, multiple) - channels}, literal(x.dtype(), 0));
    return apply(old.op(), std::move(operands));
  });
}

}  // namespace anybatch
