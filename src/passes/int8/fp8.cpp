#include <limits>

#include "builder/functions.hpp"
#include "passes/int8/byte_values.hpp"

namespace anybatch {
namespace {

constexpr double largest_e4m3 = 448;
constexpr double smallest_normal_e4m3 = 0x1p-6;
/// A float loses nothing by a wider range but its smallest values, so samples may be this much louder than calibrated.
constexpr double headroom = 2;

/// The nearest E4M3 number, with ties to even, and saturating.
Value nearest_e4m3(const Value& unclamped) {
  const Value x = clamp(unclamped, -largest_e4m3, largest_e4m3);
  const Value spread = x * (0x1p20 + 1);  // Veltkamp's splitting, which keeps 4 of f32's 24 bits.
  constexpr double shift = 0x1.8p14;      // An f32 of this size has the subnormals' step of 2^-9.
  return where(less(abs(x), like(x, smallest_normal_e4m3)), x + shift - shift, spread - (spread - x));
}

/// The scale that takes the largest magnitude along `axes` to the end of E4M3's range.
Value scale_along(const Value& x, const Axes& axes) {
  return max(reduce(ReduceOp::max, abs(x), axes) / largest_e4m3, std::numeric_limits<float>::min());
}

}  // namespace

Graph round_to_fp8(const Graph& graph, const Calibration& calibration,
                   const std::function<bool(const std::string&)>& wanted) {
  ValueMap<std::pair<Value, Value>> images;  // The codes and the scale, made once for all their readers.
  return rewrite(graph, [&](const Value& old, std::vector<Value> operands) {
    const auto* geometry = old.as<op::Conv>();
    if (geometry == nullptr || old.dtype() != DType::f32 || geometry->groups > 1 || !wanted(old.origin()))
      return apply(old.op(), std::move(operands));

    const Value& source = without_reshapes(operands[0]);
    auto& [image, step] = images[source];
    if (!image) {
      const std::optional<float> largest = calibrated_magnitude(old.operand(0), calibration);
      step = largest ? scalar(DType::f32, headroom * *largest / largest_e4m3)
                     : reshape(scale_along(source, axis_range(0, source.rank())), {});
      image = nearest_e4m3(source * (1 / step));
    }

    const Value& weights = operands[1];
    const Value scales = scale_along(weights, {1, 2, 3});
    const Value codes = nearest_e4m3(weights / scales);
    // Rounding the weights shifts each channel's mean by the errors times the inputs' means.
    const Value offsets = sum((weights - codes * scales) * channel_constant(input_means(old, calibration)), {1, 2, 3});
    const Sizes filters{old.dim(3)};
    const Value sums = apply(old.op(), {reshape(image, operands[0].shape()), codes});
    return map(ScalarOp::fma, {sums, reshape(scales, filters) * step, reshape(offsets, filters)});
  });
}

}  // namespace anybatch
