#pragma once

#include <optional>

#include "passes/int8/quantize.hpp"
#include "passes/shortcuts.hpp"

namespace anybatch {

/// An 8-bit format: a real value is its code less `zero`, times `step`, the scale.
struct ByteFormat {
  DType dtype = DType::i8;
  float step = 1;
  int zero = 0;
  Value shares;  ///< Null, or a constant by which the step is multiplied along the last axis.
};

/// Which values of a simplified graph become 8-bit, and how.
struct ByteValues {
  ValueSet convolutions;   ///< Those that become integer ones on their own.
  ValueMap<Terms> joined;  ///< Sums that become one integer convolution.
  /// Values that are quantized where they are computed, and those that only move such codes.
  ValueMap<ByteFormat> formats;
  ValueSet moved;  ///< Those of `formats` that only move codes.
  /// Values that a float product or an output needs unquantized. Only integer convolutions read their codes.
  ValueSet kept_real;
};

ByteValues choose_byte_values(const Graph& graph, const Calibration& calibration,
                              const std::function<bool(const std::string& origin)>& wanted);

/// The convolutions that read a value.
enum class Readers : std::uint8_t { depthwise, any };
/// Those of `values_to_range` whose channels may have shares.
ValueMap<Readers> values_to_balance(const Graph& graph);

/// The correlation of the pixels that neighbouring taps of a convolution read; 0 where the calibration cannot tell.
float smoothness_under(const Value& conv, const Calibration& calibration);
/// The largest that a convolution's image was seen to hold. Empty if that is unknown or 0.
std::optional<float> calibrated_magnitude(const Value& image, const Calibration& calibration);
/// Of each channel that a convolution reads; zeros where the calibration has none.
std::vector<float> input_means(const Value& conv, const Calibration& calibration);

bool is_padded(const op::Conv& conv);
/// For max(x, bound) and min(x, bound) with one constant bound: x and the bound.
std::optional<std::pair<Value, double>> as_clamp(const Value& value);
/// For a convolution plus a constant for each channel: the convolution and the bias.
std::optional<std::pair<Value, Value>> as_biased_conv(const Value& value);

}  // namespace anybatch
