#include <limits>

#include "builder/functions.hpp"
#include "passes/int8/byte_values.hpp"

namespace anybatch {
namespace {

/// A float loses nothing by a wider range but its smallest values, so samples may be this much louder than calibrated.
constexpr double headroom = 2;

/// The scale that takes the largest magnitude along `axes` to the end of E4M3's range.
Value scale_along(const Value& x, const Axes& axes) {
  return max(reduce(ReduceOp::max, abs(x), axes) / largest_e4m3, std::numeric_limits<float>::min());
}

/// Rounds under any views, so that the kernel which computes the value does it.
Value rounded(const Value& x, const Value& step) {
  if (x.as<op::View>() != nullptr && !tends_to_exceed(x.operand(0).size(), x.size()))
    return apply(x.op(), {rounded(x.operand(0), step)});
  return map(ScalarOp::nearest_e4m3, {x * (1 / step)});
}

/// Channel k of a convolution is about sums * scales[k] + offsets[k].
struct RoundedConv {
  Value sums;
  Value scales;
  Value offsets;

  Value plus(const Value& bias) const { return map(ScalarOp::fma, {sums, scales, offsets + bias}); }
};

}  // namespace

Graph round_to_fp8(const Graph& graph, const Calibration& calibration,
                   const std::function<bool(const std::string&)>& wanted) {
  ValueMap<std::pair<Value, Value>> images;  // The codes and the scale, made once for all their readers.
  ValueMap<RoundedConv> convolutions;
  return rewrite(graph, [&](const Value& old, std::vector<Value> operands) {
    if (const auto biased = as_biased_conv(old); biased && convolutions.contains(biased->first))
      return reshape(convolutions.at(biased->first).plus(biased->second), old.shape());
    const auto* geometry = old.as<op::Conv>();
    if (geometry == nullptr || old.dtype() != DType::f32 || geometry->groups > 1 || !wanted(old.origin()))
      return apply(old.op(), std::move(operands));

    const Value& source = without_reshapes(operands[0]);
    auto& [image, step] = images[source];
    if (!image) {
      const std::optional<float> largest = calibrated_magnitude(old.operand(0), calibration);
      step = largest ? scalar(DType::f32, headroom * *largest / largest_e4m3)
                     : reshape(scale_along(source, axis_range(0, source.rank())), {});
      image = rounded(source, step);
    }

    const Value& weights = operands[1];
    const Value scales = scale_along(weights, {1, 2, 3});
    const Value codes = map(ScalarOp::nearest_e4m3, {weights / scales});
    // Rounding the weights shifts each channel's mean by the errors times the inputs' means.
    const Value offsets = sum((weights - codes * scales) * channel_constant(input_means(old, calibration)), {1, 2, 3});
    const Sizes filters{old.dim(3)};
    const Value sums = apply(old.op(), {reshape(image, operands[0].shape()), codes});
    sums.label({}, old.origin());
    convolutions[old] = {sums, reshape(scales, filters) * step, reshape(offsets, filters)};
    return convolutions[old].plus(scalar(DType::f32, 0));
  });
}

}  // namespace anybatch
