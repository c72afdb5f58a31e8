// The spare channels repeat the last real one, so they overflow or turn to NaN only where it does. The convolution that
// reads them has weights of zero there.
#include "passes/wide_channels.hpp"

#include <algorithm>
#include <ranges>

#include "builder/functions.hpp"
#include "passes/weights.hpp"

namespace anybatch {
namespace {

struct Channels {
  int axis = 0;
  int64_t width = 0;
};

bool is_depthwise(const Value& conv) {
  const int64_t groups = conv.as<op::Conv>()->groups;
  return groups > 1 && conv.dim(3) == groups && conv.operand(0).dim(3) == groups;
}

/// The operand's axis that a view shows whole as `axis`, if that is its innermost one.
std::optional<int> viewed_axis(const Value& value, const op::View& view, int axis) {
  const Value& x = value.operand(0);
  const int64_t channels = value.dim(axis);
  int inner = x.rank() - 1;
  while (inner > 0 && identical(x.dim(inner), 1)) --inner;
  bool keeps_pixels = inner >= 0 && identical(x.dim(inner), channels) && identical(view.strides[axis], 1) &&
                      known_divisor(view.offset) % channels == 0;
  for (int other = 0; other < value.rank(); ++other)
    keeps_pixels &=
        other == axis || identical(value.dim(other), 1) || known_divisor(view.strides[other]) % channels == 0;
  return keeps_pixels ? std::optional(inner) : std::nullopt;
}

/// The axis of an operand from whose positions alone those along `axis` of the value are computed.
std::optional<int> source_axis(const Value& value, std::size_t operand, int axis) {
  const auto unless = [&](bool exception) { return exception ? std::nullopt : std::optional(axis); };
  const auto cases = Overloaded{
      [&](const op::Map&) { return unless(!identical(value.operand(operand).dim(axis), value.dim(axis))); },
      [&](const op::View& view) { return viewed_axis(value, view, axis); },
      [&](const op::Pad& pad) { return unless(!identical(pad.before[axis], 0) || !identical(pad.after[axis], 0)); },
      [&](const op::Concat& concat) { return unless(concat.axis == axis); },
      [&](const op::Reduce&) { return unless(false); },
      [&](const op::Conv&) { return unless(operand > 0 || axis != 3 || !is_depthwise(value)); },
      [&](const op::Gather& gather) {
        const int source = axis - value.operand(1).rank() + 1;
        return operand == 0 && source > gather.axis ? std::optional(source) : std::nullopt;
      },
      [](const auto&) { return std::optional<int>(); }};
  return std::visit(cases, value.op());
}

/// For each value that should be wider, the widest that any of its users would take.
ValueMap<Channels> wanted_channels(const Graph& graph, const std::function<int64_t(const Value&)>& width_for) {
  ValueMap<Channels> wanted;
  const auto want = [&](const Value& x, Channels channels) {
    Channels& known = wanted.try_emplace(x, channels).first->second;
    if (known.axis == channels.axis) known.width = std::max(known.width, channels.width);
  };
  const std::vector<Value> order = topological_order(graph);
  for (const Value& value : std::views::reverse(order)) {
    if (value.as<op::Conv>() != nullptr && value.operand(0).dim(3) > 1 && width_for(value) > value.operand(0).dim(3))
      want(value.operand(0), {3, width_for(value)});
    if (!wanted.contains(value)) continue;
    const auto [axis, width] = wanted.at(value);
    for (std::size_t i = 0; i < value.operands().size(); ++i) {
      if (const auto source = source_axis(value, i, axis)) want(value.operand(i), {*source, width});
    }
  }
  return wanted;
}

Value with_last_repeated(const Value& x, Channels channels) {
  return gather(x, min(iota(channels.width), static_cast<double>(x.dim(channels.axis) - 1)), channels.axis);
}

class Widener {
 public:
  explicit Widener(ValueMap<Channels> wanted) : wanted_(std::move(wanted)) {}

  Value replace(const Value& old, std::vector<Value> operands) {
    const auto found = wanted_.find(old);
    const Value wide = found != wanted_.end() ? widened(old, operands, found->second) : Value();
    if (!wide) return apply(old.op(), std::move(operands));
    wide.label("", old.origin());
    wide_.emplace(old, wide);
    return slice(wide, found->second.axis, 0, old.dim(found->second.axis));
  }

  /// Null unless `old` has a wider form along that axis.
  Value wide_form(const Value& old, Channels channels) const {
    const auto found = wide_.find(old);
    if (found == wide_.end() || wanted_.at(old).axis != channels.axis) return {};
    return slice(found->second, channels.axis, 0, channels.width);
  }

 private:
  /// Null unless it is a dense convolution, or follows from values that are wide already.
  Value widened(const Value& old, std::vector<Value> operands, Channels channels) const {
    Op op = old.op();
    auto* conv = std::get_if<op::Conv>(&op);
    if (conv != nullptr && (channels.axis != 3 || is_coded(operands[1]))) return {};
    bool follows = conv != nullptr && conv->groups == 1;
    std::vector<std::pair<std::size_t, Channels>> narrow;
    for (std::size_t i = 0; i < operands.size(); ++i) {
      const std::optional<int> axis = source_axis(old, i, channels.axis);
      if (!axis) continue;
      const Value wide = wide_form(old.operand(i), {*axis, channels.width});
      if (wide) operands[i] = wide;
      if (!wide) narrow.emplace_back(i, Channels{*axis, channels.width});
      follows |= static_cast<bool>(wide);
    }
    if (!follows) return {};
    for (const auto& [i, own] : narrow) operands[i] = with_last_repeated(operands[i], own);

    if (conv != nullptr) {
      operands[1] = with_last_repeated(operands[1], {0, channels.width});
      if (conv->groups > 1) conv->groups = channels.width;
    } else if (auto* view = std::get_if<op::View>(&op)) {
      const auto spread = [&](Size& step) { step = formal_quotient(step, old.dim(channels.axis)) * channels.width; };
      spread(view->offset);
      std::ranges::for_each(view->strides, spread);
      view->strides[channels.axis] = 1;
      view->shape[channels.axis] = channels.width;
    }
    return apply(std::move(op), std::move(operands));
  }

  ValueMap<Channels> wanted_;
  ValueMap<Value> wide_;
};

}  // namespace

Graph with_wide_channels(const Graph& graph, const std::function<int64_t(const Value& conv)>& width_for) {
  Widener widener(wanted_channels(graph, width_for));
  return rewrite(graph, [&](const Value& old, std::vector<Value> operands) {
    const bool is_short = old.as<op::Conv>() != nullptr && width_for(old) > old.operand(0).dim(3);
    if (const Value image = is_short ? widener.wide_form(old.operand(0), {3, width_for(old)}) : Value()) {
      operands[1] = pad_axis(operands[1], 3, 0, image.dim(3) - operands[1].dim(3));
      operands[0] = image;
    }
    return widener.replace(old, std::move(operands));
  });
}

}  // namespace anybatch
