// FP8 reaches this pass as floats that were rounded to E4M3 and then scaled, whether calibration chose the scales or
// the model brought them. Where both operands of a convolution are such, it multiplies their codes instead.
#include <algorithm>
#include <array>
#include <cmath>

#include "base/system/threads.hpp"
#include "builder/functions.hpp"
#include "graph/lazy_tensor.hpp"
#include "passes/int8/quantize.hpp"
#include "passes/passes.hpp"

namespace anybatch {
namespace {

/// The largest E4M3 number with each fraction. A filter's largest weight is one of them, times its scale.
constexpr std::array<float, 8> largest_numbers{448, 416, 384, 352, 320, 288, 256, 240};

/// How far a weight may be from its code's number times its scale. It has been rounded since, perhaps to f16.
struct Tolerance {
  float relative;
  float absolute;
};
constexpr Tolerance f32_tolerance{0x1p-20F, 0};
constexpr Tolerance f16_tolerance{0x1p-10F, 0x1p-24F};

/// The real values are the codes' numbers times `scale`, which is a constant.
struct Coded {
  Value codes;
  Value scale;
};

/// Empty unless `x` is within `slack` of an E4M3 number.
std::optional<std::uint8_t> code_of(float x, float slack) {
  const float size = std::abs(x);
  if (!std::isfinite(size)) return std::nullopt;
  const int exponent = std::ilogb(std::max<float>(size, smallest_normal_e4m3));
  const float step = std::ldexp(1.0F, exponent - 3);
  const float nearest = std::nearbyint(size / step);
  if (std::abs(size - nearest * step) > slack || nearest * step > largest_e4m3) return std::nullopt;
  return (x < 0 ? 0x80 : 0) + 8 * (exponent + 6) + static_cast<int>(nearest);
}

/// Fills `codes` and gives the scale, or 0 if there is none for which all the weights are E4M3 numbers.
float encode_filter(std::span<const float> filter, std::span<std::uint8_t> codes, Tolerance tolerance) {
  float largest = 0;
  for (const float weight : filter) largest = std::max(largest, std::abs(weight));
  for (const float number : largest_numbers) {
    const float scale = largest > 0 ? largest / number : 1;
    std::size_t done = 0;
    for (; done < filter.size(); ++done) {
      const float slack = std::abs(filter[done]) * tolerance.relative + tolerance.absolute;
      const std::optional<std::uint8_t> code = code_of(filter[done] / scale, slack / scale);
      if (!code) break;
      codes[done] = *code;
    }
    if (done == filter.size()) return scale;
  }
  return 0;
}

/// With a scale for each filter. Lazy ones are made, and not kept.
std::optional<Coded> coded_weights(const Value& filters, Tolerance tolerance) {
  const Tensor weights =
      filters.lazy() ? filters.lazy()->recipe().make().reshaped(filters.shape()) : *filters.constant();
  Tensor codes(DType::u8, weights.shape());
  std::vector<float> scales(weights.shape().front());
  const int64_t length = weights.size() / std::ssize(scales);
  const std::span<std::uint8_t> all = codes.mutable_values<std::uint8_t>();
  parallel_for(std::ssize(scales), [&](int64_t k) {
    scales[k] =
        encode_filter(weights.values<float>().subspan(k * length, length), all.subspan(k * length, length), tolerance);
  });
  if (std::ranges::count(scales, 0.0F) > 0) return std::nullopt;
  return Coded{constant(codes), channel_constant(scales)};
}

/// Finds images' codes, which are made once for all their readers.
class Images {
 public:
  std::optional<Coded> coded(const Value& x) {
    if (!known_.contains(x)) known_.emplace(x, found(x));
    return known_.at(x);
  }

 private:
  std::optional<Coded> found(const Value& x) {
    if (x.is(ScalarOp::nearest_e4m3)) {
      const Value codes = map(ScalarOp::e4m3_code, {x.operand(0)});
      codes.label(x.name(), x.origin());
      return Coded{codes, scalar(DType::f32, 1)};
    }
    const auto* pad = x.as<op::Pad>();
    const bool scales = x.is(ScalarOp::mul) && x.operand(1).constant() != nullptr && x.operand(1).size() == 1;
    const bool moves = x.as<op::View>() != nullptr || (pad != nullptr && pad->fill.real == 0);
    if (!is_float(x.dtype()) || !(scales || moves || x.is(ScalarOp::cast))) return std::nullopt;
    std::optional<Coded> inner = coded(x.operand(0));
    if (inner && scales) inner->scale = inner->scale * cast(reshape(x.operand(1), {}), DType::f32);
    if (inner && moves) {
      const Op op = pad != nullptr ? op::Pad{pad->before, pad->after, literal(DType::u8, 0)} : x.op();
      inner->codes = apply(op, {inner->codes});
    }
    return inner;
  }

  ValueMap<std::optional<Coded>> known_;
};

}  // namespace

Graph with_fp8_products(const Graph& graph, const Target& target) {
  if (!target.multiplies_fp8) return graph;
  Images images;
  return rewrite(graph, [&](const Value& old, std::vector<Value> operands) {
    const auto* conv = old.as<op::Conv>();
    // FP8's accumulators are about as accurate as TF32, so a layer that is to have f32's accuracy cannot use them.
    const bool suits = conv != nullptr && conv->groups == 1 && conv->arithmetic != Arithmetic::f32;
    const auto image = suits ? images.coded(operands[0]) : std::nullopt;
    if (!image) return apply(old.op(), std::move(operands));
    const bool has_halves = has_half_operands(conv->arithmetic, target);
    const auto weights = coded_weights(operands[1], has_halves ? f16_tolerance : f32_tolerance);
    if (!weights) return apply(old.op(), std::move(operands));
    op::Conv geometry = *conv;
    if (!has_halves) geometry.arithmetic = Arithmetic::tf32;  // So that no pass imitates bf16 on the codes.
    const Value sums = apply(geometry, {image->codes, weights->codes});
    sums.label({}, old.origin());
    const Value scales = weights->scale * image->scale;
    return is_all(scales, 1) ? sums : sums * scales;
  });
}

}  // namespace anybatch
