#pragma once

#include <functional>
#include <optional>

#include "base/shape.hpp"

// Weights of a few bits: as a model stores them, and as the kernels that unpack them take them.
namespace anybatch {

/// A weight is (the value of its code - zero) * scale, and the weights of a block share the last two.
struct CodeFormat {
  int bits = 4;               ///< 2, 4 or 8.
  std::vector<float> values;  ///< Of each code. Empty for integers, and only those have zeros.
  // A float's values also follow from its fields, which is faster than a table of 256.
  int fraction_bits = 0;
  int exponent_bias = 0;

  DType scale_type = DType::f32;    ///< A float type, or u8 for a position in `scale_values`.
  std::vector<float> scale_values;  ///< 256, if the scales are codes themselves.
  std::optional<DType> zero_type;   ///< u8 or f32. None if every zero is `common_zero`.
  int common_zero = 0;
};

struct CodeTensors {
  Tensor codes;   ///< u8, each with 8 / bits codes.
  Tensor scales;  ///< One for each block, like the zeros.
  Tensor zeros;
};

/// Filters [n, k] whose blocks run along k.
struct BlockCodes : CodeFormat {
  int64_t filters = 0;
  int64_t depth = 0;
  int64_t block = 0;  ///< A multiple of 8 that fills whole words. The last block may be cut short.
  /// The codes as [n, 4 * words()], unsigned and the low bits first, and the others as [n, blocks()].
  std::function<CodeTensors()> make;

  int64_t words() const { return ceil_div(depth * bits, 32); }
  int64_t blocks() const { return ceil_div(depth, block); }
  /// Of all that `make` gives.
  int64_t bytes() const;
};

/// Where each weight of a tensor has its code and its block. A reshape changes nothing here, and a transpose only the
/// order of the axes, so neither reads a weight.
struct StoredCodes {
  /// Position i is `i * stride` codes and `i / block * block_stride` blocks from the first.
  struct Axis {
    int64_t size = 1;
    int64_t stride = 1;
    int64_t block = 1;
    int64_t block_stride = 0;
  };

  CodeFormat format;
  std::vector<Axis> axes;  ///< They count through the weights in order, whatever the tensor's own shape.
  std::function<CodeTensors()> make;
  bool is_scaled = true;   ///< If not, the one scale is 1 and the weights are a narrow type's own values.
  bool is_signed = false;  ///< The integers are in two's complement, and the zeros raised by 2^(bits - 1) to suit.
  bool has_high_bits_first = false;

  /// The axes that make up each one of `shape`, if they can be cut so.
  std::optional<std::vector<std::vector<Axis>>> axes_by(const Shape& shape) const;
  /// Whether the codes lie in the order of the weights, with no gaps.
  bool is_dense() const;
  /// As filters along the first axis of `shape`, if kernels can take them.
  std::optional<BlockCodes> as_filters(const Shape& shape) const;
  /// The largest that any code would give in any block.
  float largest_magnitude() const;
};

}  // namespace anybatch
