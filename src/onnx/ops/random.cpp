#include <bit>
#include <numbers>

#include "onnx/link/steps.hpp"
#include "onnx/ops/common.hpp"

// A random number is a hash of a key and its element's position, so it has no state and needs no operator of its own.
namespace anybatch::onnx {
namespace {

Value word(std::uint64_t bits) { return scalar({.dtype = DType::u64, .integer = std::bit_cast<int64_t>(bits)}); }
Value shifted(const Value& x, int bits) { return map(ScalarOp::shift_right, {x, word(bits)}); }

/// SplitMix64's finalizer: each bit of x affects each of the result's.
Value mixed(Value x) {
  const auto folded = [&](int bits) { return map(ScalarOp::bit_xor, {x, shifted(x, bits)}); };
  x = folded(30) * word(0xbf58476d1ce4e5b9);
  x = folded(27) * word(0x94d049bb133111eb);
  return folded(31);
}

/// A hash for each of `count` positions.
Value stream(const Value& key, Size count) {
  constexpr std::uint64_t golden_ratio = 0x9e3779b97f4a7c15;
  return mixed(key + cast(iota(count) + 1.0, DType::u64) * word(golden_ratio));
}

/// Floats count by their fixed-point values, since a graph cannot read their bits.
Value as_words(const Value& x) {
  constexpr double limit = 0x1p30;
  if (!is_float(x.dtype())) return cast(x, DType::u64);
  const Value real = cast(x, DType::f32);
  return cast(cast(where(is_nan(real), like(real, 0), clamp(real, -limit, limit)) * limit, DType::i64), DType::u64);
}

Value lower_hash(const NodeContext& node) {
  Value hash = mixed(word(node.integer("salt")));
  for (int i = 0; i < node.input_count(); ++i) {
    const Value words = as_words(reshape(node.input(i), {node.input(i).size()}));
    hash = mixed(hash + reshape(sum(mixed(words + stream(word(i), words.size())), {0}), {}));
  }
  return hash;
}

Value random_words(const NodeContext& node, const Sizes& shape) {
  const Value& key = node.input(key_input);
  return node.options().is_quiet ? broadcast_to(key, shape) : reshape(stream(key, element_count(shape)), shape);
}

/// Between 0 and 1 and never either, from the upper or the lower half of each word.
Value fraction(const Value& words, bool lower = false) {
  const Value bits = shifted(lower ? words * word(std::uint64_t{1} << 32) : words, 41);
  return (cast(cast(bits, DType::i32), DType::f32) + 0.5) * 0x1p-23;
}

Value in_asked_type(const NodeContext& node, const Value& x, DType fallback) {
  return cast(x, node.has("dtype") ? dtype_from_code(node.integer("dtype")) : fallback);
}

Value uniform(const NodeContext& node, const Value& words) {
  return fraction(words) * (node.real("high", 1) - node.real("low", 0)) + node.real("low", 0);
}

/// By Box and Muller's transform.
Value normal(const NodeContext& node, const Value& words) {
  const Value radius = sqrt(log(fraction(words)) * -2.0);
  const Value angle = fraction(words, true) * (2 * std::numbers::pi);
  return radius * map(ScalarOp::cos, {angle}) * node.real("scale", 1) + node.real("mean", 0);
}

using Distribution = Value (*)(const NodeContext&, const Value& words);

template <Distribution distribution>
Value lower_random(const NodeContext& node) {
  return in_asked_type(node, distribution(node, random_words(node, node.integers("shape"))), DType::f32);
}

template <Distribution distribution>
Value lower_random_like(const NodeContext& node) {
  return in_asked_type(node, distribution(node, random_words(node, node.input(0).shape())), node.input(0).dtype());
}

Value lower_bernoulli(const NodeContext& node) {
  const Value& p = node.input(0);
  return in_asked_type(node, less(fraction(random_words(node, p.shape())), cast(p, DType::f32)), p.dtype());
}

/// The class whose logarithm is largest after Gumbel's noise is added.
Value lower_multinomial(const NodeContext& node) {
  const Value logits = unsqueeze(cast(node.input_of_rank(0, 2), DType::f32), 1);
  const Value words = random_words(node, {logits.dim(0), node.count("sample_size", 1), logits.dim(2)});
  const Value noisy = logits - log(-log(fraction(words)));
  return in_asked_type(node, pick(position_of(ReduceOp::max, noisy, 2), 2, 0), DType::i32);
}

Operands lower_dropout(const NodeContext& node) {
  const Value& x = node.input(0);
  const auto mask = [&](const Value& kept) { return cast(kept, node.opset() >= 10 ? DType::boolean : x.dtype()); };
  if (!node.has_input(2) || !known_truth(node.input(2)) || (node.has_input(1) && node.known_real(1) == 0)) {
    return {x, node.wants_output(1) ? mask(full(DType::boolean, x.shape(), 1)) : Value()};
  }
  if (!node.has_input(key_input)) {
    throw Error(ErrorKind::unsupported, "training mode is supported only where it is a constant",
                "export the model in one mode");
  }
  const double ratio = node.has_input(1) ? node.known_real(1) : 0.5;
  const Value draws = fraction(random_words(node, x.shape()));
  const Value kept = less_equal(like(draws, ratio), draws);
  return {where(kept, x / (1 - ratio), like(x, 0)), mask(kept)};
}

}  // namespace

const Operator& hash_operator() {
  static const Operator hash{"Hash", lower_hash, "salt"};
  return hash;
}

Operators random_operators() {
  constexpr Trait random = Trait::random;
  return {
      {"Bernoulli", lower_bernoulli, "dtype seed", random | Trait::chooses},
      {"Dropout", lower_dropout, "ratio seed", random, {2}},
      {"Multinomial", lower_multinomial, "dtype sample_size seed", random | Trait::chooses},
      {"RandomNormal", lower_random<normal>, "dtype mean scale seed shape", random},
      {"RandomNormalLike", lower_random_like<normal>, "dtype mean scale seed", random},
      {"RandomUniform", lower_random<uniform>, "dtype high low seed shape", random},
      {"RandomUniformLike", lower_random_like<uniform>, "dtype high low seed", random},
  };
}

}  // namespace anybatch::onnx
