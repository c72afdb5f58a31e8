#include <algorithm>
#include <map>

#include "builder/functions.hpp"
#include "passes/fuse/grouping.hpp"
#include "passes/int8/byte_values.hpp"
#include "passes/passes.hpp"
#include "plan/heads.hpp"

namespace anybatch {
namespace {

/// `x` with one leading axis as two, of which the inner has `times` elements. An axis of size 1 still broadcasts.
Value with_axis_split(const Value& x, int axis, Size times) {
  const Sizes halves = identical(x.dim(axis), 1) ? Sizes{1, 1} : Sizes{x.dim(axis) / times, times};
  return reshape(x, joined({sizes(x, 0, axis), halves, sizes(x, axis + 1, x.rank())}));
}

/// The product of `a` with matrices that are each repeated along a leading axis, which reads them where they lie.
Value product_with_repeats(const Op& op, const Value& a, const Value& b) {
  const Value* under = &b;
  while (under->as<op::View>() != nullptr && under->operand(0).as<op::View>() != nullptr) under = &under->operand(0);
  const auto* repeats = under->as<op::View>();
  if (repeats == nullptr || *under == b) return {};
  for (int copies = 0; copies < under->rank(); ++copies) {
    const Size times = under->dim(copies);
    if (!identical(repeats->strides[copies], 0) || times.is_free() || times == 1) continue;
    for (int axis = 0; axis < b.rank() - 2; ++axis) {
      if (known_divisor(b.dim(axis)) % times != 0) continue;
      const Value shared = with_axis_split(b, axis, times);
      if (shared.operand(0) == under->operand(0)) return apply(op, {with_axis_split(a, axis, times), shared});
    }
  }
  return {};
}

/// Pads heads with zeros, in the weights of the layer that makes them where it can.
class HeadPadder {
 public:
  /// `axis` runs along a head.
  Value padded(const Value& x, int axis, int64_t width) {
    const int64_t head = x.dim(axis);
    if (const auto* view = x.as<op::View>(); view != nullptr && takes_whole_heads(*view, axis)) {
      if (const Value layer = wider_layer(without_reshapes(x.operand(0)), head, width)) {
        op::View wider{view->shape, {}, view->offset / head * width};
        for (const Size stride : view->strides) wider.strides.push_back(formal_quotient(stride, head) * width);
        wider.shape[axis] = width;
        wider.strides[axis] = 1;
        return apply(wider, {layer});
      }
    }
    const int last = x.rank() - 1;
    return move_axis(pad_axis(move_axis(x, axis, last), last, 0, width - head), last, axis);
  }

 private:
  static bool takes_whole_heads(const op::View& view, int axis) {
    const auto is_whole = [&](Size size) { return known_divisor(size) % view.shape[axis] == 0 && size >= 0; };
    const auto steps_by_heads = [&](int other) {
      return other == axis || identical(view.shape[other], 1) || is_whole(view.strides[other]);
    };
    return identical(view.strides[axis], 1) && is_whole(view.offset) &&
           std::ranges::all_of(axis_range(0, static_cast<int>(view.shape.size())), steps_by_heads);
  }

  /// Null unless `layer` is a convolution, perhaps with a bias. Queries, keys and values may all come from one.
  Value wider_layer(const Value& layer, int64_t head, int64_t width) {
    const auto [conv, bias] = as_biased_conv(layer).value_or(std::pair(layer, Value()));
    if (conv.as<op::Conv>() == nullptr || conv.as<op::Conv>()->groups > 1 || conv.dim(3) % head != 0) return {};
    const auto wider = [&, filters = conv.dim(3)](const Value& x) {
      const Value heads = pad_axis(reshape(x, {filters / head, head, x.size() / filters}), 1, 0, width - head);
      return reshape(heads, joined({{filters / head * width}, sizes(x, 1, x.rank())}));
    };
    Value& made = layers_[{layer.serial(), head}];
    if (made) return made;
    made = apply(conv.op(), {conv.operand(0), wider(conv.operand(1))});
    made.label({}, conv.origin());
    if (bias) made = made + wider(bias);
    made.label({}, layer.origin());
    return made;
  }

  std::map<std::pair<std::uint64_t, int64_t>, Value> layers_;
};

}  // namespace

Graph with_shared_heads_in_place(const Graph& graph) {
  return rewrite(graph, [](const Value& old, std::vector<Value> operands) {
    const Value product = is_product(old) && old.as<op::Conv>() == nullptr
                              ? product_with_repeats(old.op(), operands[0], operands[1])
                              : Value();
    return product ? reshape(product, old.shape()) : apply(old.op(), std::move(operands));
  });
}

Graph with_aligned_heads(const Graph& graph, const Target& target) {
  if (!target.fuses_attention) return graph;
  const auto aligned = [&](Size head, const Value& product) {
    const int64_t element_bytes = has_half_operands(*arithmetic_in(product.op()), target) ? 2 : 4;
    return head.is_free() || head > widest_head ? head : round_up(head, ceil_div(target.row_alignment, element_bytes));
  };
  const fusion::Analysis analysis(graph);
  ValueSet scores;
  ValueSet mixes;
  for (const Value& value : analysis.order) {
    const Value product = value.as<op::Attention>() != nullptr ? analysis.scores_product(value) : Value();
    if (!product || *arithmetic_in(product.op()) != *arithmetic_in(value.op())) continue;
    scores.insert(product);
    mixes.insert(value);
  }

  HeadPadder padder;
  return rewrite(graph, [&](const Value& old, std::vector<Value> operands) {
    const int last = old.rank() - 1;
    const Size head = scores.contains(old) ? operands[0].dim(last) : mixes.contains(old) ? old.dim(last) : Size();
    const Size width = identical(head, 0) ? head : aligned(head, old);
    if (identical(width, head)) return apply(old.op(), std::move(operands));
    if (scores.contains(old))
      return apply(old.op(), {padder.padded(operands[0], last, width), padder.padded(operands[1], last - 1, width)});
    return slice(apply(old.op(), {operands[0], padder.padded(operands[1], last, width)}), last, 0, head);
  });
}

}  // namespace anybatch
