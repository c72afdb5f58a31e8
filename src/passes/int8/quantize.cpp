#include "passes/int8/quantize.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

#include "base/error.hpp"
#include "base/system/threads.hpp"
#include "builder/build.hpp"
#include "passes/int8/byte_values.hpp"
#include "passes/int8/filters.hpp"

namespace anybatch {
namespace {

constexpr double unbounded = std::numeric_limits<double>::infinity();

/// A convolution of bytes, cast to f32. Channel k of the float one is about sum * scales[k] + offsets[k].
struct IntegerConv {
  Value sum;
  std::vector<float> scales;
  std::vector<float> offsets;
};

/// Rounding the weights shifts each channel's mean by the errors times the inputs' means. The offsets take that back,
/// and what the zero point adds.
IntegerConv integer_conv(const op::Conv& geometry, const Value& image, const ByteFormat& format, const Tensor& weights,
                         std::span<const float> input_means, float smoothness) {
  const int64_t filters = weights.shape().front();
  const int64_t channels = weights.shape().back();
  const int64_t length = weights.size() / filters;
  Tensor bytes(DType::i8, weights.shape());
  IntegerConv result{{}, std::vector<float>(filters), std::vector<float>(filters)};
  parallel_for(filters, [&](int64_t k) {
    const std::span<const float> filter = weights.values<float>().subspan(k * length, length);
    const std::span<std::int8_t> rounded = bytes.mutable_values<std::int8_t>().subspan(k * length, length);
    float largest = 0;
    for (const float weight : filter) largest = std::max(largest, std::abs(weight));
    const float scale = std::max(largest / 127, std::numeric_limits<float>::min());
    round_filter(filter, weights.shape(), scale, smoothness, rounded,
                 [](float x) { return static_cast<std::int8_t>(std::clamp(std::lrint(x), -127L, 127L)); });
    const int64_t first_channel = k / (filters / geometry.groups) * channels;
    double shift = 0;
    int64_t total = 0;
    for (int64_t tap = 0; tap < length; tap += channels) {
      for (int64_t c = 0; c < channels; ++c) {
        const std::int8_t byte = rounded[tap + c];
        total += byte;
        shift += (static_cast<float>(byte) * scale - filter[tap + c]) * input_means[first_channel + c];
      }
    }
    result.scales[k] = scale * format.step;
    result.offsets[k] = static_cast<float>(-shift - static_cast<double>(total * format.zero) * result.scales[k]);
  });
  result.sum = cast(conv(image, constant(bytes), geometry), DType::f32);
  return result;
}

/// `factor`, times `by_channel` unless that is null.
Value scaled(const Value& by_channel, double factor) {
  return by_channel ? by_channel * factor : scalar(DType::f32, factor);
}

/// Each weight times the share of the channel that it reads.
Value with_shares(const Value& weights, int64_t groups, const Value& shares) {
  if (!shares) return weights;
  const int64_t channels = weights.dim(-1);
  const Value by_group = reshape(weights, {groups, weights.size() / groups / channels, channels});
  return reshape(by_group * reshape(shares, {groups, 1, channels}), weights.shape());
}

Value multiply_add(const Value& a, const Value& b, const Value& c) { return map(ScalarOp::fma, {a, b, c}); }

/// Builds the new graph value by value. Its maps go from old values to new ones.
class Quantizer {
 public:
  Quantizer(const Graph& graph, const Calibration& calibration, ByteValues chosen)
      : calibration_(calibration), chosen_(std::move(chosen)), users_(users_of(graph)) {}

  void add(const Value& old) {
    if (chosen_.convolutions.contains(old)) add_convolution(old);
    if (const auto sum = chosen_.joined.find(old); sum != chosen_.joined.end()) add_joined(old, sum->second);
    const Value real = reals_[old] = computed(old, {});
    if (real != old) real.label(old.name(), old.origin());
    const auto format = chosen_.formats.find(old);
    if (format == chosen_.formats.end()) return;

    const bool moved = chosen_.moved.contains(old);
    const Value bytes = bytes_[old] = moved ? moved_bytes(old) : rounded(old, format->second);
    // The name goes to the bytes, which are what is stored: they are the tensor's numbers but for a factor.
    bytes.label(old.name(), old.origin());
    const bool from_real = moved && !is_read_as_bytes(old.operand(0));
    const bool padded_for_max = old.as<op::Pad>() != nullptr && old.as<op::Pad>()->fill.real != 0;
    if (chosen_.kept_real.contains(old) || from_real) return;
    read_as_bytes_.insert(old);
    if (padded_for_max) return;
    reals_[old] = codes_of(old) * scaled(format->second.shares, format->second.step);
    reals_[old].label("", old.origin());
  }

  const Value& real(const Value& old) const { return reals_.at(old); }

 private:
  /// What is wanted of a value: to be multiplied by a positive factor, and then clamped to [lowest, highest] anyway.
  struct Use {
    double factor = 1;
    double lowest = -unbounded;
    double highest = unbounded;
    Value by_channel;  ///< Null, or further factors along the last axis, each at least 1.

    bool scales() const { return factor != 1 || by_channel; }
    Value factors() const { return scaled(by_channel, factor); }
  };

  bool is_read_as_bytes(const Value& old) const { return read_as_bytes_.contains(old); }
  /// Whether the value may be computed anew for its user, because no other needs it as it is.
  bool is_private(const Value& old) const {
    return users_.at(old).size() == 1 && !chosen_.kept_real.contains(old) && !bytes_.contains(old);
  }

  /// Of each channel that a convolution reads, over its share.
  std::vector<float> means_of(const Value& conv) const {
    std::vector<float> found = input_means(conv, calibration_);
    const Value& shares = chosen_.formats.at(conv.operand(0)).shares;
    if (shares) std::ranges::transform(found, shares.constant()->values<float>(), found.begin(), std::divides());
    return found;
  }

  Value weights_of(const Value& conv) const {
    return with_shares(conv.operand(1), conv.as<op::Conv>()->groups, chosen_.formats.at(conv.operand(0)).shares);
  }

  /// An 8-bit value's codes as floats, less its zero point.
  Value codes_of(const Value& old) const {
    const Value codes = cast(bytes_.at(old), DType::f32);
    const int zero = chosen_.formats.at(old).zero;
    return zero == 0 ? codes : codes - static_cast<double>(zero);
  }

  /// What those are multiplied by to give it as `use` wants it.
  Value steps_of(const Value& old, const Use& use) const {
    const ByteFormat& format = chosen_.formats.at(old);
    const Value steps = scaled(format.shares, format.step * use.factor);
    return use.by_channel ? steps * use.by_channel : steps;
  }

  void add_convolution(const Value& old) {
    const Value& image = old.operand(0);
    convolutions_[old] = integer_conv(*old.as<op::Conv>(), bytes_.at(image), chosen_.formats.at(image),
                                      *weights_of(old).constant(), means_of(old), smoothness_under(old, calibration_));
    convolutions_[old].sum.label("", old.origin());
  }

  /// Each input's step goes into its weights, so that all the products of a filter have one scale.
  void add_joined(const Value& old, const Terms& terms) {
    const auto& [a, b] = terms;
    std::vector<Value> weights;
    std::vector<float> means;
    for (const Term& term : terms) {
      const float step = chosen_.formats.at(term.conv.operand(0)).step;
      weights.push_back(weights_of(term.conv) * step);
      for (const float mean : means_of(term.conv)) means.push_back(mean / step);
    }
    const Value image = side_by_side(terms, bytes_.at(a.conv.operand(0)), bytes_.at(b.conv.operand(0)));
    const Value& sum = (convolutions_[old] = integer_conv({}, image, {}, *concat(weights, 3).constant(), means, 0)).sum;
    sum.operand(0).label("", a.conv.origin());
    sum.label("", b.conv.origin());
  }

  Value moved_bytes(const Value& old) const {
    std::vector<Value> operands;
    for (const Value& operand : old.operands()) {
      operands.push_back(operand.dtype() == DType::f32 ? bytes_.at(operand) : real(operand));
    }
    Op op = old.op();
    if (auto* pad = std::get_if<op::Pad>(&op)) {
      pad->fill = literal(operands.front().dtype(), pad->fill.real == 0 ? chosen_.formats.at(old).zero : -unbounded);
    }
    return apply(std::move(op), std::move(operands));
  }

  Value rounded(const Value& old, const ByteFormat& format) const {
    const double lowest = format.dtype == DType::i8 ? -128 : -format.zero;
    const Use use{1.0 / format.step, lowest, lowest + 255, format.shares ? 1 / format.shares : Value()};
    const Value steps = chosen_.kept_real.contains(old) ? real(old) * use.factors() : computed(old, use);
    return saturate(format.zero == 0 ? steps : map(ScalarOp::round, {steps}) + static_cast<double>(format.zero),
                    format.dtype);
  }

  /// An operand as `use` wants it.
  Value operand(const Value& old, const Use& use) const {
    if (!use.scales()) return real(old);
    if (is_read_as_bytes(old)) return codes_of(old) * steps_of(old, use);
    return is_private(old) ? computed(old, use) : real(old) * use.factors();
  }

  /// The value from its operands, with the factor folded into constants as far back as it goes.
  Value computed(const Value& old, const Use& use) const {
    if (const auto sum = chosen_.joined.find(old); sum != chosen_.joined.end()) {
      return reshape(scaled_sum(old, sum->second[0].bias + sum->second[1].bias, use), old.shape());
    }
    if (convolutions_.contains(old)) return scaled_sum(old, scalar(DType::f32, 0), use);
    if (const auto biased = as_biased_conv(old); biased && convolutions_.contains(biased->first)) {
      return reshape(scaled_sum(biased->first, biased->second, use), old.shape());
    }
    if (is_reshape(old) && (!use.by_channel || (old.operand(0).rank() > 0 && old.operand(0).dim(-1) == old.dim(-1))))
      return reshape(operand(old.operand(0), use), old.shape());
    if (const auto clamp = as_clamp(old); clamp && use.scales()) {
      const double bound = clamp->second * use.factor;
      const Value inner = operand(clamp->first, use);
      if (old.is(ScalarOp::max))
        return bound < use.lowest + (use.by_channel ? 1e-9 : 0.5) ? inner : max(inner, scaled(use.by_channel, bound));
      return bound > use.highest - 0.5 ? inner : min(inner, scaled(use.by_channel, bound));
    }
    for (const int side : {1, 0}) {
      if (!old.is(ScalarOp::add) || !is_read_as_bytes(old.operand(side))) continue;
      if (use.by_channel && old.operand(1 - side).shape() != old.shape()) continue;
      const Value& residual = old.operand(side);
      return multiply_add(codes_of(residual), steps_of(residual, use),
                          operand(old.operand(1 - side), {.factor = use.factor, .by_channel = use.by_channel}));
    }
    if (use.scales()) return real(old) * use.factors();
    std::vector<Value> operands;
    for (const Value& each : old.operands()) operands.push_back(real(each));
    return operands == old.operands() ? old : apply(old.op(), std::move(operands));
  }

  Value scaled_sum(const Value& old, const Value& bias, const Use& use) const {
    const IntegerConv& integer = convolutions_.at(old);
    return multiply_add(integer.sum, channel_constant(integer.scales) * use.factors(),
                        (channel_constant(integer.offsets) + bias) * use.factors());
  }

  const Calibration& calibration_;
  ByteValues chosen_;
  ValueMap<std::vector<Value>> users_;
  ValueMap<Value> reals_;
  ValueMap<Value> bytes_;
  ValueMap<IntegerConv> convolutions_;
  ValueSet read_as_bytes_;  ///< All their users read their bytes, so the unrounded values are never stored.
};

}  // namespace

void check_shares(const ChannelShares& shares) {
  for (const auto& [name, channels] : shares) {
    if (std::ranges::all_of(channels, [](float share) { return share > 1e-6F && share <= 1; })) continue;
    throw Error(ErrorKind::bad_file, fmt::format("the scales of the channels of '{}' are damaged", name),
                "calibrate again");
  }
}

Graph quantize(const Graph& graph, const Calibration& calibration,
               const std::function<bool(const std::string&)>& wanted) {
  ByteValues chosen = choose_byte_values(graph, calibration, wanted);
  if (chosen.convolutions.empty() && chosen.joined.empty()) return graph;
  Quantizer quantizer(graph, calibration, std::move(chosen));
  for (const Value& value : topological_order(graph)) quantizer.add(value);
  Graph result{graph.inputs, {}};
  for (const Value& output : graph.outputs) result.outputs.push_back(quantizer.real(output));
  return result;
}

}  // namespace anybatch
