#include "passes/int8/byte_values.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <memory>
#include <ranges>

#include "builder/build.hpp"

namespace anybatch {
namespace {

/// Tensors share a scale only if their ranges differ by at most this factor, which costs the narrowest three bits.
constexpr float most_unlike = 8;
/// A tensor gets a zero point if it reaches below zero by at most this part of its range above.
constexpr float shallow = 0.5;
/// The largest K for which an INT8 product cannot overflow its 32-bit accumulator.
constexpr int64_t longest_sum = std::numeric_limits<std::int32_t>::max() / (255 * 127);

bool is_float_conv(const Value& value) { return value.as<op::Conv>() != nullptr && value.dtype() == DType::f32; }

/// The operands whose elements `value` only moves or selects, so that it can work on their 8-bit codes instead.
std::span<const Value> moved_operands(const Value& value) {
  const std::span<const Value> operands = value.operands();
  if (value.dtype() != DType::f32) return {};
  if (value.as<op::Concat>() != nullptr) {
    return std::ranges::any_of(operands, &Value::constant) ? std::span<const Value>() : operands;
  }
  const auto* pad = value.as<op::Pad>();
  const auto* reduce = value.as<op::Reduce>();
  const bool moves =
      value.as<op::View>() != nullptr || value.as<op::Gather>() != nullptr ||
      (reduce != nullptr && reduce->function == ReduceOp::max) ||
      (pad != nullptr && (pad->fill.real == 0 || pad->fill.real <= std::numeric_limits<float>::lowest()));
  return operands.first(moves && operands[0].constant() == nullptr ? 1 : 0);
}

/// Where the elements of a value are computed, and the values that move them from there.
struct Route {
  std::vector<Value> sources;
  std::vector<Value> movers;
};

Route route_to(const Value& value) {
  Route route;
  ValueSet seen{value};
  for (std::vector<Value> pending{value}; !pending.empty();) {
    const Value next = pending.back();
    pending.pop_back();
    const std::span<const Value> operands = moved_operands(next);
    (operands.empty() ? route.sources : route.movers).push_back(next);
    for (const Value& operand : operands) {
      if (seen.insert(operand).second) pending.push_back(operand);
    }
  }
  return route;
}

std::string range_name(const Value& value) { return value.name().empty() ? value.origin() + "/inner" : value.name(); }

/// Null if it is missing or empty.
const Range* range_of(const Value& source, const Calibration& calibration) {
  const auto range = calibration.ranges.find(range_name(source));
  return range != calibration.ranges.end() && std::isnormal(range->second.scale / 256) ? &range->second : nullptr;
}

Value conv_of(const Value& reshaped) {
  const Value& value = without_reshapes(reshaped);
  if (const auto biased = as_biased_conv(value)) return biased->first;
  return is_float_conv(value) ? value : Value();
}

/// Where two convolutions are added, the shallower one's result is stored for the other's epilogue to read. Maps each
/// such sum to that stored value.
ValueMap<Value> shortcuts_of(const std::vector<Value>& order) {
  ValueMap<int> depths;
  ValueMap<Value> shortcuts;
  for (const Value& value : order) {
    int depth = 0;
    for (const Value& operand : value.operands()) depth = std::max(depth, depths.at(operand));
    depths[value] = depth + (is_float_conv(value) ? 1 : 0);
    if (!value.is(ScalarOp::add)) continue;
    const Value& a = value.operand(0);
    const Value& b = value.operand(1);
    if (a != b && conv_of(a) && conv_of(b) && a.shape() == b.shape())
      shortcuts[value] = without_reshapes(depths[a] < depths[b] ? a : b);
  }
  return shortcuts;
}

ValueSet never_negative(const std::vector<Value>& order) {
  ValueSet found;
  const auto known = [&](const Value& value) { return found.contains(value); };
  for (const Value& value : order) {
    const auto clamp = as_clamp(value);
    const std::span<const Value> moved = moved_operands(value);
    const bool from_such = clamp ? clamp->second >= 0 && (value.is(ScalarOp::max) || known(clamp->first))
                                 : !moved.empty() && std::ranges::all_of(moved, known);
    if (from_such || value.is(ScalarOp::sigmoid) || value.is(ScalarOp::abs)) found.insert(value);
  }
  return found;
}

/// Whether each channel of what a mover moves is still one channel afterwards.
bool keeps_channels(const Value& mover) {
  const int last = mover.rank() - 1;
  const Value& moved = mover.operand(0);
  if (last < 0 || moved.rank() == 0) return false;
  if (const auto* concat = mover.as<op::Concat>()) return concat->axis == last;
  if (const auto* gather = mover.as<op::Gather>()) return gather->axis != moved.rank() - 1;
  const auto* pad = mover.as<op::Pad>();
  if (pad != nullptr && pad->before.back() != 0) return false;
  return (mover.as<op::View>() == nullptr || is_reshape(mover)) && mover.dim(-1) == moved.dim(-1);
}

Value without_clamps(const Value& value) {
  const auto clamp = as_clamp(without_reshapes(value));
  return clamp ? without_clamps(clamp->first) : without_reshapes(value);
}

bool is_residual_sum(const Value& value) {
  const auto is_whole = [&](const Value& term) { return term.constant() == nullptr && term.shape() == value.shape(); };
  return value.is(ScalarOp::add) && std::ranges::all_of(value.operands(), is_whole);
}

/// The shares of a mover's channels, from those of its operands.
Value moved_shares(const Value& mover, const ValueMap<ByteFormat>& formats) {
  if (mover.as<op::Concat>() == nullptr) return formats.at(mover.operand(0)).shares;
  const auto has_shares = [&](const Value& part) { return static_cast<bool>(formats.at(part).shares); };
  if (std::ranges::none_of(mover.operands(), has_shares)) return {};
  std::vector<Value> parts;
  for (const Value& part : mover.operands())
    parts.push_back(has_shares(part) ? formats.at(part).shares : full(DType::f32, {part.dim(-1)}, 1));
  return concat(parts, 0);
}

/// Groups sources into sets that share a quantization format, as the parts of a concatenation must.
class SharedFormats {
 public:
  SharedFormats(const std::vector<Value>& order, const Calibration& calibration)
      : calibration_(calibration), never_negative_(never_negative(order)) {}

  /// Returns false, and changes nothing, if a range is missing or empty or if the ranges differ too much. A
  /// convolution pads with the code 0, so what it reads `with_padding` can have no other zero point.
  bool unite(const std::vector<Value>& sources, bool with_padding = false) {
    auto united = std::make_shared<Set>(Set{.is_padded = with_padding});
    for (const Value& source : sources) {
      if (const auto known = sets_.find(source); known != sets_.end()) {
        united->members.insert(known->second->members.begin(), known->second->members.end());
        united->is_padded |= known->second->is_padded;
      }
      united->members.insert(source);
    }
    float narrowest = std::numeric_limits<float>::max();
    for (const Value& member : united->members) {
      const Range* range = range_of(member, calibration_);
      if (range == nullptr) return false;
      narrowest = std::min(narrowest, range->scale);
      united->above = std::max(united->above, range->scale);
      if (!range->negative || never_negative_.contains(member)) continue;
      // The caller decides how low an input goes, whatever calibration saw.
      united->below = std::max(united->below, range->scale * (member.as<op::Input>() != nullptr ? 1 : range->depth));
      united->has_depths &= range->depth < 1;
    }
    if (united->above > most_unlike * narrowest) return false;
    for (const Value& member : united->members) sets_[member] = united;
    return true;
  }

  ValueMap<ByteFormat> formats() const {
    ValueMap<ByteFormat> formats;
    for (const auto& [value, set] : sets_) formats[value] = set->format();
    return formats;
  }

 private:
  struct Set {
    ValueSet members;
    float above = 0;  ///< This and the next are in the unit of Range::scale.
    float below = 0;
    bool has_depths = true;
    bool is_padded = false;

    ByteFormat format() const {
      if (below > 0 && (is_padded || !has_depths || below > shallow * above)) return {DType::i8, above};
      const auto zero = static_cast<int>(std::ceil(255 * below / (above + below)));
      return {DType::u8, above * 127 / static_cast<float>(255 - zero), zero};
    }
  };

  const Calibration& calibration_;
  ValueSet never_negative_;
  ValueMap<std::shared_ptr<const Set>> sets_;
};

/// Two integer convolutions that are added become one if they can. Else the shortcut's result is stored as bytes.
void choose_shortcuts(const Graph& graph, const std::vector<Value>& order, SharedFormats& shared, ByteValues& chosen) {
  const ValueMap<std::vector<Value>> users = users_of(graph);
  const ValueSet outputs(graph.outputs.begin(), graph.outputs.end());
  const ValueMap<ByteFormat> formats = shared.formats();
  const auto is_integer_conv = [&](const Value& term) { return chosen.convolutions.contains(conv_of(term)); };
  const auto fit_together = [&](const Value& a, const Value& b) {
    const ByteFormat& first = formats.at(route_to(a).sources.front());
    const ByteFormat& second = formats.at(route_to(b).sources.front());
    return first.dtype == second.dtype && first.zero + second.zero == 0 && a.dim(3) + b.dim(3) <= longest_sum;
  };
  for (const auto& [sum, shortcut] : shortcuts_of(order)) {
    if (!std::ranges::all_of(sum.operands(), is_integer_conv)) continue;
    const std::optional<Terms> terms = terms_of(sum, users, outputs);
    if (terms && fit_together(terms->front().conv.operand(0), terms->back().conv.operand(0))) {
      chosen.joined.emplace(sum, *terms);
    } else {
      shared.unite({shortcut});
    }
  }
}

ValueSet needed_real(const Graph& graph, const std::vector<Value>& order, const ValueSet& integer_convolutions) {
  ValueSet needed(graph.outputs.begin(), graph.outputs.end());
  needed.insert(graph.inputs.begin(), graph.inputs.end());
  for (const Value& value : std::views::reverse(order)) {
    if (is_product(value) && !integer_convolutions.contains(value)) {
      needed.insert(value.operands().begin(), value.operands().end());
    } else if (needed.contains(value)) {
      for (const Value& operand : moved_operands(value)) needed.insert(operand);
    }
  }
  return needed;
}

}  // namespace

bool is_padded(const op::Conv& conv) {
  return conv.pad_before != op::Conv{}.pad_before || conv.pad_after != op::Conv{}.pad_after;
}

Value channel_constant(const std::vector<float>& values) {
  return constant(Tensor::copy_of(TensorView(std::span(values), Shape{std::ssize(values)})));
}

std::optional<float> calibrated_magnitude(const Value& image, const Calibration& calibration) {
  float scale = 0;
  for (const Value& source : route_to(image).sources) {
    const Range* range = range_of(source, calibration);
    if (range == nullptr) return std::nullopt;
    scale = std::max(scale, range->scale);
  }
  return 127 * scale;
}

float smoothness_under(const Value& conv, const Calibration& calibration) {
  const Route route = route_to(conv.operand(0));
  const Value& weights = conv.operand(1);
  // It was measured along the axis before the last. In a transposed picture that is still a side, but not in a
  // sequence.
  const bool is_plane = weights.dim(1) > 1 && weights.dim(2) > 1;
  if (!is_plane && !std::ranges::all_of(route.movers, keeps_channels)) return 0;
  float least = 1;
  for (const Value& source : route.sources) {
    const Range* range = range_of(source, calibration);
    least = std::min(least, range != nullptr ? range->smoothness : 0);
  }
  float smoothness = least;  // No pow, whose last bit may differ between machines.
  for (int64_t apart = std::ranges::max(conv.as<op::Conv>()->dilation); apart > 1; --apart) smoothness *= least;
  return smoothness;
}

std::vector<float> input_means(const Value& conv, const Calibration& calibration) {
  const int64_t channels = conv.operand(0).dim(-1);
  const auto means = calibration.input_means.find(conv.origin());
  const bool known = means != calibration.input_means.end() && std::ssize(means->second) == channels;
  return known ? means->second : std::vector<float>(channels);
}

std::optional<std::pair<Value, double>> as_clamp(const Value& value) {
  if (!value.is(ScalarOp::max) && !value.is(ScalarOp::min)) return std::nullopt;
  for (const int side : {0, 1}) {
    const std::optional<Literal> bound = uniform_value(value.operand(1 - side));
    if (bound && value.operand(side).shape() == value.shape()) return {{value.operand(side), bound->real}};
  }
  return std::nullopt;
}

std::optional<std::pair<Value, Value>> as_biased_conv(const Value& value) {
  if (!value.is(ScalarOp::add)) return std::nullopt;
  for (const int side : {0, 1}) {
    const Value& conv = without_reshapes(value.operand(side));
    const Value& bias = value.operand(1 - side);
    if (!is_float_conv(conv) || conv.size() != value.size() || bias.constant() == nullptr || bias.rank() == 0) continue;
    if (bias.size() == conv.dim(-1) && bias.dim(-1) == conv.dim(-1)) return {{conv, reshape(bias, {bias.size()})}};
  }
  return std::nullopt;
}

NamedValues values_to_range(const Graph& graph) {
  const std::vector<Value> order = topological_order(graph);
  ValueSet wanted;
  for (const auto& [sum, shortcut] : shortcuts_of(order)) wanted.insert(shortcut);
  for (const Value& value : order) {
    if (!is_float_conv(value)) continue;
    for (const Value& source : route_to(value.operand(0)).sources) wanted.insert(source);
  }
  NamedValues values;
  for (const Value& value : order) {
    if (wanted.contains(value)) values.emplace_back(range_name(value), value);
  }
  return values;
}

ValueMap<Readers> values_to_balance(const Graph& graph) {
  ValueMap<Readers> readers;
  ValueSet unfit;
  for (const Value& value : topological_order(graph)) {
    if (is_float_conv(value)) {
      const Route route = route_to(value.operand(0));
      const Readers own = value.operand(1).dim(-1) == 1 ? Readers::depthwise : Readers::any;
      for (const Value& source : route.sources) readers[source] = std::max(readers[source], own);
      if (!std::ranges::all_of(route.movers, keeps_channels)) unfit.insert(route.sources.begin(), route.sources.end());
    }
  }
  std::erase_if(readers, [&](const auto& entry) {
    // The fastest epilogues add a residual with one scale, and between two dense convolutions, as in a ResNet, moving
    // the spread to the weights gains no more than it loses. A depthwise filter gains enough to be worth either.
    const Value inner = without_clamps(entry.first);
    return unfit.contains(entry.first) || (entry.second == Readers::any && (conv_of(inner) || is_residual_sum(inner)));
  });
  return readers;
}

NamedValues values_to_average(const Graph& graph) {
  std::map<std::string, std::vector<Value>> convolutions;
  for (const Value& value : topological_order(graph)) {
    if (is_float_conv(value)) convolutions[value.origin()].push_back(value);
  }
  NamedValues values;
  for (const auto& [origin, own] : convolutions) {
    // A name cannot tell apart the several products of a node such as an LSTM.
    if (own.size() == 1) values.emplace_back(origin, mean(own.front().operand(0), {0, 1, 2}));
  }
  return values;
}

ByteValues choose_byte_values(const Graph& graph, const Calibration& calibration,
                              const std::function<bool(const std::string&)>& wanted) {
  const std::vector<Value> order = topological_order(graph);
  SharedFormats shared(order, calibration);
  ByteValues chosen;
  for (const Value& value : order) {
    if (!is_float_conv(value) || !wanted(value.origin())) continue;
    const Route route = route_to(value.operand(0));
    if (value.operand(1).size() > longest_sum * value.dim(-1) ||
        !shared.unite(route.sources, is_padded(*value.as<op::Conv>())))
      continue;
    chosen.convolutions.insert(value);
    chosen.moved.insert(route.movers.begin(), route.movers.end());
  }
  choose_shortcuts(graph, order, shared, chosen);
  chosen.formats = shared.formats();
  for (const auto& [value, readers] : calibration.shares.empty() ? ValueMap<Readers>() : values_to_balance(graph)) {
    const auto shares = calibration.shares.find(range_name(value));
    if (shares == calibration.shares.end() || !chosen.formats.contains(value)) continue;
    const Value along_channels = channel_constant(shares->second);
    if (along_channels.size() == value.dim(-1)) chosen.formats.at(value).shares = along_channels;
  }
  for (const Value& value : order) {
    if (!chosen.moved.contains(value)) continue;
    ByteFormat format = chosen.formats.at(value.operand(0));
    format.shares = moved_shares(value, chosen.formats);
    chosen.formats[value] = format;
  }
  chosen.kept_real = needed_real(graph, order, chosen.convolutions);
  for (const auto& [sum, terms] : chosen.joined) {
    for (const Term& term : terms) chosen.convolutions.erase(term.conv);
  }
  return chosen;
}

}  // namespace anybatch
