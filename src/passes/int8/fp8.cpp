#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <numeric>

#include "base/system/threads.hpp"
#include "builder/functions.hpp"
#include "passes/int8/byte_values.hpp"
#include "passes/int8/filters.hpp"

namespace anybatch {
namespace {

/// A float loses nothing by a wider range but its smallest values, so samples may be this much louder than calibrated.
constexpr float headroom = 2;
constexpr auto largest_code = static_cast<float>(largest_e4m3);

/// Rounded to E4M3's four bits, by Veltkamp's splitting.
float with_four_bits(float x) {
  const float spread = x * (0x1p20F + 1);
  return spread - (spread - x);
}

float nearest_e4m3(float x) {
  constexpr auto subnormal_step = static_cast<float>(smallest_normal_e4m3 / 8);
  if (std::abs(x) < 8 * subnormal_step) return std::nearbyint(x / subnormal_step) * subnormal_step;
  return with_four_bits(std::clamp(x, -largest_code, largest_code));
}

/// The squared error of rounding the weights times `factor`.
float rounding_error(std::span<const float> filter, float factor) {
  std::array<float, 8> sums{};  // Apart, so that the loop vectorises and still adds in one order on every machine.
  const auto add = [&](std::size_t lane, float weight) {
    const float error = with_four_bits(weight * factor) - weight * factor;
    sums[lane] += error * error;
  };
  std::size_t i = 0;
  for (; i + sums.size() <= filter.size(); i += sums.size()) {
    for (std::size_t lane = 0; lane < sums.size(); ++lane) add(lane, filter[i + lane]);
  }
  for (; i < filter.size(); ++i) add(0, filter[i]);
  return std::accumulate(sums.begin(), sums.end(), 0.0F);
}

/// All the scales of an octave suit a float's range, and each rounds the weights differently. This errs least.
float best_scale(std::span<const float> filter) {
  constexpr int tries = 16;
  float largest = largest_code * std::numeric_limits<float>::min();
  for (const float weight : filter) largest = std::max(largest, std::abs(weight));
  float best = largest_code;
  float least = std::numeric_limits<float>::infinity();
  for (int i = 0; i < tries; ++i) {
    const float top = largest_code - largest_code / (2 * tries) * static_cast<float>(i);
    const float error = rounding_error(filter, top / largest) / (top * top);
    if (error < least) std::tie(best, least) = std::pair(top, error);
  }
  return largest / best;
}

/// The codes of an image: its real values are about codes * step + centres.
struct RoundedImage {
  Value codes;
  Value step;
  std::vector<float> centres;  ///< For each channel, or empty.
};

/// Rounds under any views, so that the kernel which computes the value does it.
Value rounded(const Value& x, const Value& step) {
  if (x.as<op::View>() != nullptr && !tends_to_exceed(x.operand(0).size(), x.size()))
    return apply(x.op(), {rounded(x.operand(0), step)});
  return map(ScalarOp::nearest_e4m3, {x * (1 / step)});
}

/// FP8's error grows with the value, so each channel is rounded less its mean, if `means` has them.
RoundedImage rounded_image(const Value& source, std::optional<float> largest, std::vector<float> means) {
  if (!largest) {
    const Value own = reshape(reduce(ReduceOp::max, abs(source), axis_range(0, source.rank())), {});
    const Value step = max(own / largest_e4m3, std::numeric_limits<float>::min());
    return {rounded(source, step), step};
  }
  float farthest = 0;
  for (const float mean : means) farthest = std::max(farthest, std::abs(mean));
  const float step = (headroom * *largest + farthest) / largest_code;
  if (farthest == 0) return {rounded(source, scalar(DType::f32, step)), scalar(DType::f32, step)};
  // As a zero point is, each centre is a code. So a ReLU's zeros stay exact.
  std::vector<float> zeros(means.size());
  for (std::size_t c = 0; c < means.size(); ++c) {
    zeros[c] = nearest_e4m3(-means[c] / step);
    means[c] = -zeros[c] * step;
  }
  const Value centred = map(ScalarOp::fma, {source, scalar(DType::f32, 1 / step), channel_constant(zeros)});
  return {map(ScalarOp::nearest_e4m3, {centred}), scalar(DType::f32, step), std::move(means)};
}

/// Channel k of a convolution is about sums * scales[k] + offsets[k].
struct RoundedConv {
  Value sums;
  Value scales;
  Value offsets;

  Value plus(const Value& bias) const { return map(ScalarOp::fma, {sums, scales, offsets + bias}); }
};

/// The offsets bring back the centres, and the shift of each channel's mean by the weights' errors.
RoundedConv rounded_conv(const Value& old, const RoundedImage& image, const Calibration& calibration) {
  const Tensor& weights = *old.operand(1).constant();
  const int64_t filters = weights.shape().front();
  const int64_t length = weights.size() / filters;
  const std::vector<float> means = input_means(old, calibration);
  std::vector<float> centres = image.centres;
  centres.resize(means.size());
  const float smoothness = smoothness_under(old, calibration);
  Tensor codes(DType::f32, weights.shape());
  std::vector<float> scales(filters);
  std::vector<float> offsets(filters);
  parallel_for(filters, [&](int64_t k) {
    const std::span<const float> filter = weights.values<float>().subspan(k * length, length);
    const std::span<float> own = codes.mutable_values<float>().subspan(k * length, length);
    scales[k] = best_scale(filter);
    round_filter(filter, weights.shape(), scales[k], smoothness, own, [](float x) { return nearest_e4m3(x); });
    double offset = 0;
    for (int64_t tap = 0; tap < length; tap += std::ssize(means)) {
      for (int64_t c = 0; c < std::ssize(means); ++c) {
        const double weight = double{own[tap + c]} * scales[k];
        offset += (filter[tap + c] - weight) * means[c] + weight * centres[c];
      }
    }
    offsets[k] = static_cast<float>(offset);
  });
  const Value sums = apply(old.op(), {reshape(image.codes, old.operand(0).shape()), constant(codes)});
  sums.label({}, old.origin());
  return {sums, channel_constant(scales) * image.step, channel_constant(offsets)};
}

/// Whether a convolution takes its image less the channels' means. Padding would have to be the centres, and the
/// channels of a view are not those of the kernel that rounds it. Only pictures gain: the means of a sequence's
/// channels are small, or those of a few loud tokens.
bool takes_centres(const Value& conv) {
  const Value& image = conv.operand(0);
  const Value& source = without_reshapes(image);
  const bool is_picture = !identical(image.dim(1), 1) && !identical(image.dim(2), 1);
  return is_picture && !is_padded(*conv.as<op::Conv>()) && source.as<op::View>() == nullptr && source.rank() > 0 &&
         identical(source.dim(-1), image.dim(-1));
}

}  // namespace

Graph round_to_fp8(const Graph& graph, const Calibration& calibration,
                   const std::function<bool(const std::string&)>& wanted) {
  const auto becomes_fp8 = [&](const Value& value) {
    const auto* conv = value.as<op::Conv>();
    return conv != nullptr && value.dtype() == DType::f32 && conv->groups == 1 && wanted(value.origin());
  };
  ValueSet uncentred;
  for (const Value& value : topological_order(graph)) {
    if (becomes_fp8(value) && !takes_centres(value)) uncentred.insert(without_reshapes(value.operand(0)));
  }
  ValueMap<RoundedImage> images;  // Made once for all their readers.
  ValueMap<RoundedConv> convolutions;
  return rewrite(graph, [&](const Value& old, std::vector<Value> operands) {
    if (const auto biased = as_biased_conv(old); biased && convolutions.contains(biased->first))
      return reshape(convolutions.at(biased->first).plus(biased->second), old.shape());
    if (!becomes_fp8(old)) return apply(old.op(), std::move(operands));

    const Value& source = without_reshapes(old.operand(0));
    if (!images.contains(source)) {
      const bool centred = !uncentred.contains(source);
      const Value& own = without_reshapes(operands[0]);
      images[source] =
          rounded_image(centred ? reshape(own, source.shape()) : own, calibrated_magnitude(old.operand(0), calibration),
                        centred ? input_means(old, calibration) : std::vector<float>());
    }
    convolutions[old] = rounded_conv(old, images.at(source), calibration);
    return convolutions[old].plus(scalar(DType::f32, 0));
  });
}

}  // namespace anybatch
