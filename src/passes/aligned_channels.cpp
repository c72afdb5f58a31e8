#include <numeric>

#include "eval/build.hpp"
#include "passes/passes.hpp"

namespace anybatch {
namespace {

/// [n, h, w, c], grown with zeros to whole blocks, as [n, h / block[0], w / block[1], block[0] * block[1] * channels].
Value space_to_depth(const Value& x, const std::array<int64_t, 2>& before, const std::array<int64_t, 2>& blocks,
                     const std::array<int64_t, 2>& block, int64_t channels) {
  Shape after{0, 0, 0, channels - x.dim(3)};
  for (int axis = 0; axis < 2; ++axis)
    after[axis + 1] = blocks.at(axis) * block.at(axis) - before.at(axis) - x.dim(axis + 1);
  const Value padded = pad(x, {0, before[0], before[1], 0}, after, literal(x.dtype(), 0));
  const Value split = reshape(padded, {x.dim(0), blocks[0], block[0], blocks[1], block[1], channels});
  return reshape(permute(split, {0, 1, 3, 2, 4, 5}), {x.dim(0), blocks[0], blocks[1], block[0] * block[1] * channels});
}

/// A strided convolution of few channels (a network's stem) as one of stride 1 over blocks of stride x stride pixels.
/// That fills its rows with pixels, where padding alone would fill them with zeros.
Value over_blocks(const Value& old, const Value& image, const Value& weights, int64_t multiple) {
  const op::Conv& geometry = *old.as<op::Conv>();
  const int64_t block_size = geometry.stride[0] * geometry.stride[1];
  const int64_t channels = round_up(image.dim(3), multiple / std::gcd(multiple, block_size));
  const std::array taps{ceil_div(weights.dim(1), geometry.stride[0]), ceil_div(weights.dim(2), geometry.stride[1])};
  const std::array blocks{old.dim(1) + taps[0] - 1, old.dim(2) + taps[1] - 1};
  return apply(op::Conv{.arithmetic = geometry.arithmetic},
               {space_to_depth(image, geometry.pad_before, blocks, geometry.stride, channels),
                space_to_depth(weights, {0, 0}, taps, geometry.stride, channels)});
}

}  // namespace

Graph with_aligned_channels(const Graph& graph, const Target& target) {
  return rewrite(graph, [&](const Value& old, std::vector<Value> operands) {
    const auto* conv = old.as<op::Conv>();
    const bool is_integer = old.dtype() == DType::i32;
    if (conv == nullptr || conv->groups > 1 || !(is_integer || conv->arithmetic == Arithmetic::f16)) {
      return apply(old.op(), std::move(operands));
    }
    const int64_t multiple = ceil_div(target.row_alignment, is_integer ? 1 : 2);
    const int64_t channels = operands[0].dim(3);
    const bool windows_cover_blocks = operands[1].dim(1) >= conv->stride[0] && operands[1].dim(2) >= conv->stride[1];
    if (channels < multiple && conv->stride[0] * conv->stride[1] > 1 && windows_cover_blocks &&
        conv->dilation[0] * conv->dilation[1] == 1) {
      return over_blocks(old, operands[0], operands[1], std::max<int64_t>(multiple, 16));
    }
    for (Value& x : operands)
      x = pad(x, {0, 0, 0, 0}, {0, 0, 0, round_up(channels, multiple) - channels}, literal(x.dtype(), 0));
    return apply(old.op(), std::move(operands));
  });
}

}  // namespace anybatch
