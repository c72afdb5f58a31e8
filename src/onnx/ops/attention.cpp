#include "onnx/ops/attention.hpp"

#include <algorithm>
#include <cmath>

namespace anybatch::onnx {
namespace {

/// Repeats each head so that there are `heads`.
Value share_heads(const Value& x, int64_t heads) {
  require(x.dim(1) > 0 && heads % x.dim(1) == 0, "one number of heads is not a multiple of the other");
  return repeat(x, 1, heads / x.dim(1));
}

/// Which keys each query may see, by their positions alone. Null if it sees all.
Value visible_keys(const NodeContext& node, Size queries, Size keys) {
  const Value key = along(iota(keys), 3, 4);
  Value query = along(iota(queries), 2, 4);
  Value visible;
  const auto restrict_to = [&](const Value& rule) { visible = visible ? visible & rule : rule; };
  if (node.has_input(4)) query = query + node.input(4).dim(2);
  if (node.has_input(6)) {
    const Value lengths = along(node.input(6), 0, 4);
    query = query + lengths - queries;
    restrict_to(less(key, lengths));
  }
  if (node.flag("is_causal")) restrict_to(less_equal(key, query));
  const int64_t left = node.integer("left_window_size", -1);
  const int64_t right = node.integer("right_window_size", -1);
  if (left >= 0) restrict_to(less_equal(query - key, integers({left})));
  if (right >= 0) restrict_to(less_equal(key - query, integers({right})));
  return visible;
}

/// What is added to the scores: the mask, and minus infinity for a key that is not seen. Null if there is nothing.
Value score_bias(const NodeContext& node, const Value& q, Size keys) {
  const Value hidden = like(q, -infinity);
  Value bias;
  if (node.has_input(3)) {
    const Value& mask = node.input(3);
    bias = mask.dtype() == DType::boolean ? where(mask, like(q, 0), hidden) : cast(mask, q.dtype());
    bias = pad_axis(bias, bias.rank() - 1, 0, std::max<Size>(keys - bias.dim(-1), 0), -infinity);
  }
  const Value visible = visible_keys(node, q.dim(2), keys);
  return visible ? where(visible, bias ? bias : like(q, 0), hidden) : bias;
}

Operands lower_attention(const NodeContext& node) {
  const bool packed = node.input(0).rank() == 3;
  const auto heads = [&](int i, std::string_view count) {
    return packed ? split_heads(node.input(i), node.count(count)) : node.input_of_rank(i, 4);
  };
  const auto with_past = [&](const Value& x, int past) {
    return node.has_input(past) ? concat({node.input(past), x}, 2) : x;
  };
  const Value q = widened(heads(0, "q_num_heads"));
  const Value k = with_past(heads(1, "kv_num_heads"), 4);
  const Value v = with_past(heads(2, "kv_num_heads"), 5);
  const Value bias = score_bias(node, q, k.dim(2));
  auto [raw, capped, biased, weights, y] = attend(q, k, v,
                                                  {.scale = node.has("scale") ? node.real("scale") : usual_scale(q),
                                                   .cap = node.real("softcap", 0),
                                                   .bias = bias,
                                                   .precision = dtype_from_code(node.integer("softmax_precision", 1))});
  if (bias) {  // A query that sees no key gives zeros.
    const Value blind = equal(reduce(ReduceOp::max, bias, {bias.rank() - 1}), like(bias, -infinity));
    if (!is_all(blind, 0)) {
      weights = where(blind, like(y, 0), weights);
      y = where(blind, like(y, 0), y);
    }
  }
  const DType dtype = node.input(0).dtype();
  const Value shown = std::array{raw, capped, biased, weights}.at(node.integer("qk_matmul_output_mode", 0));
  return {cast(packed ? join_heads(y) : y, dtype), k, v, cast(shown, dtype)};
}

Value lower_rotary_embedding(const NodeContext& node) {
  const bool packed = node.input(0).rank() == 3;
  const Value x = packed ? split_heads(node.input(0), node.count("num_heads")) : node.input_of_rank(0, 4);
  const int64_t asked = node.integer("rotary_embedding_dim", 0);
  const int64_t half = (asked == 0 ? x.dim(3) : Size(asked)) / 2;
  const auto table = [&](int i) {
    const Value& all = node.input(i);
    const Value rows = node.has_input(3) ? gather(all, wrap_indices(node.input(3), all.dim(0)), 0) : all;
    return unsqueeze(slice(rows, 2, 0, half), 1);
  };
  const Value cos = table(1);
  const Value sin = table(2);
  const bool interleaved = node.flag("interleaved");
  const Value a = slice(x, 3, 0, half, interleaved ? 2 : 1);
  const Value b = slice(x, 3, interleaved ? 1 : half, half, interleaved ? 2 : 1);
  const Value turned = stack({a * cos - b * sin, a * sin + b * cos}, interleaved ? 4 : 3);
  Value y = reshape(turned, joined({sizes(x, 0, 3), {2 * half}}));
  if (2 * half != x.dim(3)) y = concat({y, pad_axis(x, 3, -2 * half, 0)}, 3);
  return packed ? join_heads(y) : y;
}

Operands lower_linear_attention(const NodeContext& node) {
  constexpr int64_t max_unrolled_steps = 512;
  const DType dtype = node.input(0).dtype();
  const DType state_type = node.has_input(3) ? node.input(3).dtype() : dtype;
  const int64_t heads = node.integer("v_num_heads", 0) == 0 ? node.count("kv_num_heads") : node.count("v_num_heads");
  const int64_t output_heads = std::max(heads, node.count("q_num_heads"));
  const auto split_input = [&](int i, int64_t count) { return split_heads(widened(node.input(i)), count); };
  const Value q = share_heads(split_input(0, node.count("q_num_heads")), output_heads);
  const Value k = share_heads(split_input(1, node.count("kv_num_heads")), heads);
  const Value v = split_input(2, heads);
  const std::string_view rule = node.choice("update_rule", {"gated_delta", "linear", "gated", "delta"});
  const Value decay = rule.starts_with("gated") ? exp(split_input(4, heads)) : Value();
  const Value rate = rule.ends_with("delta") ? split_input(5, node.input(5).dim(-1) == 1 ? 1 : heads) : Value();
  const double scale = node.real("scale", 0) != 0 ? node.real("scale") : usual_scale(q);
  if (q.dim(2) > max_unrolled_steps) node.need_all_values();

  const Sizes shape{q.dim(0), heads, k.dim(3), v.dim(3)};
  Value state = stretched(node.has_input(3) ? widened(node.input(3)) : like(q, 0), shape);
  std::vector<Value> outputs{full(q.dtype(), {q.dim(0), output_heads, 0, v.dim(3)}, 0)};
  std::vector<Value> states{full(q.dtype(), {shape[0], 0, shape[1], shape[2], shape[3]}, 0)};
  for (int64_t t = 0; t < q.dim(2); ++t) {
    const auto now = [&](const Value& x) { return slice(x, 2, t, 1); };
    if (decay) state = state * transposed(now(decay));
    state = state + transposed(now(k)) * (rate ? now(rate) * (now(v) - matmul(now(k), state)) : now(v));
    outputs.push_back(matmul(now(q), share_heads(state, output_heads)) * scale);
    if (node.wants_output(2)) states.push_back(unsqueeze(state, 1));
  }
  return {cast(join_heads(concat(outputs, 2)), dtype), cast(state, state_type), cast(concat(states, 1), state_type)};
}

/// Every expert is applied to every row, which needs no copy of the weights for each choice.
Value lower_grouped_matmul(const NodeContext& node) {
  const Value& x = node.input_of_rank(0, 2);
  const Value& given = node.input_of_rank(1, 3);
  const Value weights = node.prepared({1}, [&] { return node.flag("transB") ? transposed(given) : given; });
  const Size rows = x.dim(0);
  Value all = matmul(x, weights);
  if (node.has_input(3)) all = all + unsqueeze(node.input_of_rank(3, 2), 1);
  require(node.input_of_rank(2, 2).dim(0) == rows, "the indices need one row for each of the input's");
  const Value chosen = wrap_indices(node.input(2), given.dim(0)) * rows + along(iota(rows), 0, 2);
  return gather(reshape(all, {given.dim(0) * rows, all.dim(2)}), chosen, 0);
}

}  // namespace

Value split_heads(const Value& x, int64_t heads) {
  require(x.rank() == 3 && x.dim(2) % heads == 0, "the heads do not divide the last of three axes");
  return permute(reshape(x, {x.dim(0), x.dim(1), heads, x.dim(2) / heads}), {0, 2, 1, 3});
}

Value join_heads(const Value& x) {
  return reshape(permute(x, {0, 2, 1, 3}), {x.dim(0), x.dim(2), x.dim(1) * x.dim(3)});
}

double usual_scale(const Value& q) { return 1 / std::sqrt(static_cast<double>(q.dim(3))); }

Attended attend(const Value& q, const Value& k, const Value& v, const Scoring& scoring) {
  const Value raw = matmul(q, transposed(share_heads(widened(k), q.dim(1)))) * scoring.scale;
  const Value capped = scoring.cap > 0 ? tanh(raw / scoring.cap) * scoring.cap : raw;
  const Value biased = scoring.bias ? capped + scoring.bias : capped;
  Value scores = cast(biased, std::max(q.dtype(), scoring.precision));
  if (scoring.sink) scores = concat({scores, broadcast_to(scoring.sink, joined({sizes(raw, 0, 3), {1}}))}, 3);
  Value weights = cast(softmax(scores, {3}), q.dtype());
  if (scoring.sink) weights = slice(weights, 3, 0, raw.dim(3));
  return {raw, capped, biased, weights, matmul(weights, cast(share_heads(v, q.dim(1)), q.dtype()))};
}

Operators attention_operators() {
  return {
      {"Attention", lower_attention,
       "is_causal kv_num_heads left_window_size q_num_heads qk_matmul_output_mode right_window_size scale softcap "
       "softmax_precision",
       Trait::multiplies},
      {"GroupedMatMul", lower_grouped_matmul, "transB", Trait::in_f32 | Trait::multiplies},
      {"LinearAttention", lower_linear_attention, "chunk_size kv_num_heads q_num_heads scale update_rule v_num_heads",
       Trait::multiplies},
      {"RotaryEmbedding", lower_rotary_embedding, "interleaved num_heads rotary_embedding_dim", Trait::in_f32},
  };
}

}  // namespace anybatch::onnx
