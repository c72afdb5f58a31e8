#include <algorithm>
#include <cmath>

#include "builder/build.hpp"
#include "graph/affine.hpp"
#include "passes/passes.hpp"

namespace anybatch {
namespace {

/// conv * scale + shift, with constants for each output channel. A null scale is 1, and a null shift is 0.
struct ScaledConv {
  Value conv;
  Value scale;
  Value shift;
};

/// The numbers that a constant operand of `map` has for each channel of `conv`, if it varies with nothing else.
Value per_channel(const Value& operand, const Value& map, const Value& conv) {
  if (operand.constant() == nullptr || !identical(map.size(), conv.size())) return {};
  const Size channels = conv.dim(3);
  const auto at =
      through(broadcast_view(operand.shape(), map.shape()), {0, {channels, 1}}, {conv.size() / channels, channels});
  if (!at || (at->strides[0] != 0 && conv.size() > channels)) return {};
  Value numbers = apply(op::View{{channels}, {at->strides[1]}, at->offset}, {operand});
  const auto is_finite = [](float x) { return std::isfinite(x); };
  return std::ranges::all_of(numbers.constant()->values<float>(), is_finite) ? numbers : Value{};
}

/// Extends `so_far` by `user`, if that is one more constant scale or shift of `value`.
std::optional<ScaledConv> extended(ScaledConv so_far, const Value& value, const Value& user) {
  if (is_reshape(user)) return so_far;
  if (user.as<op::Map>() == nullptr || user.operands().size() != 2) return std::nullopt;
  const bool is_left = user.operand(0) == value;
  Value numbers = per_channel(user.operand(is_left ? 1 : 0), user, so_far.conv);
  if (!numbers) return std::nullopt;
  if (user.is(ScalarOp::add) || (user.is(ScalarOp::sub) && is_left)) {
    if (user.is(ScalarOp::sub)) numbers = -numbers;
    so_far.shift = so_far.shift ? so_far.shift + numbers : numbers;
    return so_far;
  }
  if (user.is(ScalarOp::div) && is_left && std::ranges::count(numbers.constant()->values<float>(), 0.0F) == 0) {
    numbers = 1.0 / numbers;
  } else if (!user.is(ScalarOp::mul)) {
    return std::nullopt;
  }
  so_far.scale = so_far.scale ? so_far.scale * numbers : numbers;
  if (so_far.shift) so_far.shift = so_far.shift * numbers;
  return so_far;
}

/// For the last value of each chain of scales and shifts after a convolution, what the chain amounts to.
ValueMap<ScaledConv> find_chains(const Graph& graph) {
  const ValueMap<std::vector<Value>> users = users_of(graph);
  const ValueSet outputs(graph.outputs.begin(), graph.outputs.end());
  ValueMap<ScaledConv> chains;
  for (const Value& conv : topological_order(graph)) {
    if (conv.as<op::Conv>() == nullptr || conv.dtype() != DType::f32) continue;
    if (conv.operand(1).lazy()) continue;  // Scaling its weights would keep them in memory.
    ScaledConv chain{conv};
    Value last = conv;
    while (users.at(last).size() == 1 && !outputs.contains(last)) {
      const auto longer = extended(chain, last, users.at(last).front());
      if (!longer) break;
      chain = *longer;
      last = users.at(last).front();
    }
    if (chain.scale) chains.emplace(last, chain);
  }
  return chains;
}

Value conv_with_padding_inside(op::Conv geometry, std::vector<Value> operands) {
  const auto* pad = operands[0].as<op::Pad>();
  if (pad != nullptr && pad->fill == literal(operands[0].dtype(), 0) && operands[0].operand(0).size() > 0 &&
      pad->before[0] + pad->after[0] + pad->before[3] + pad->after[3] == 0) {
    for (int axis = 0; axis < 2; ++axis) {
      geometry.pad_before.at(axis) += pad->before[axis + 1];
      geometry.pad_after.at(axis) += pad->after[axis + 1];
    }
    operands[0] = Value(operands[0].operand(0));
  }
  return apply(geometry, std::move(operands));
}

}  // namespace

Graph with_constants_folded_into_convs(const Graph& graph) {
  const ValueMap<ScaledConv> chains = find_chains(graph);
  ValueMap<Value> new_convs;
  return rewrite(graph, [&](const Value& old, std::vector<Value> operands) {
    if (const auto* geometry = old.as<op::Conv>())
      return new_convs[old] = conv_with_padding_inside(*geometry, std::move(operands));
    const auto found = chains.find(old);
    if (found == chains.end()) return apply(old.op(), std::move(operands));
    const ScaledConv& chain = found->second;
    const Value& plain = new_convs.at(chain.conv);
    const Value scaled =
        apply(plain.op(), {plain.operand(0), plain.operand(1) * reshape(chain.scale, {plain.dim(3), 1, 1, 1})});
    scaled.label({}, chain.conv.origin());
    return reshape(chain.shift ? scaled + chain.shift : scaled, old.shape());
  });
}

}  // namespace anybatch
