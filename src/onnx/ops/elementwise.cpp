#include <algorithm>

#include "builder/lazy_constants.hpp"
#include "onnx/narrow_types.hpp"
#include "onnx/ops/common.hpp"

namespace anybatch::onnx {
namespace {

template <ScalarOp function>
Value direct(const NodeContext& node) {
  if (node.input_count() != arity(function)) throw invalid("it takes {} inputs", arity(function));
  return map(function, node.inputs());
}

template <ScalarOp function>
Value chained(const NodeContext& node) {
  Value result = node.input(0);
  for (int i = 1; i < node.input_count(); ++i) result = map(function, {result, node.input(i)});
  return result;
}

Value expm1(const Value& x) {
  const Value t = tanh(x * 0.5);  // Near 0, exp(x) - 1 would lose its digits.
  return where(less(abs(x), like(x, 0.5)), t * 2 / (1 - t), exp(x) - 1);
}

Value elu(const Value& x, double alpha) { return where(is_negative(x), (exp(x) - 1) * alpha, x); }
Value swish(const Value& x, double alpha) { return x * sigmoid(alpha == 1 ? x : x * alpha); }
bool wants_tanh(const NodeContext& node) { return node.choice("approximate", {"none", "tanh"}) == "tanh"; }

/// By squaring, so that it is exact.
Value integer_power(const Value& base, const Value& exponent) {
  const Value e = cast(exponent, DType::i64);
  const auto bit = [&](int i) { return is_positive(abs(e) & like(e, static_cast<double>(int64_t{1} << i))); };
  const Value one = like(base, 1);
  Value result = where(bit(0), base, one);
  Value square = base;
  for (int i = 1; i < 6; ++i) {  // Any larger exponent overflows, unless the base is -1, 0 or 1.
    square = square * square;
    result = result * where(bit(i), square, one);
  }
  result = where(equal(base, like(base, 0)) & !equal(e, like(e, 0)), base, result);
  return where(is_negative(e), one / result, result);
}

Value lower_pow(const NodeContext& node) {
  const Value& x = node.input(0);
  const Value& y = node.input(1);
  const bool plain_number = y.constant() != nullptr && y.size() == 1 && y.rank() <= x.rank();
  if (is_float(x.dtype())) {
    return plain_number ? power(x, node.known_real(1)) : map(ScalarOp::pow, {x, cast(y, x.dtype())});
  }
  if (plain_number && node.known_real(1) == 2) return x * x;
  if (is_integer(y.dtype())) return integer_power(x, y);
  return cast(map(ScalarOp::pow, {cast(x, DType::f64), cast(y, DType::f64)}), x.dtype());
}

Value lower_mod(const NodeContext& node) {
  return node.flag("fmod") ? direct<ScalarOp::rem>(node) : modulo(node.input(0), node.input(1));
}

Value lower_bit_shift(const NodeContext& node) {
  const Value& x = node.input(0);
  const DType bits = visit_dtype(x.dtype(), []<class T>(std::type_identity<T>) {
    return sizeof(T) == 1 ? DType::u8 : sizeof(T) == 2 ? DType::u16 : sizeof(T) == 4 ? DType::u32 : DType::u64;
  });
  require(is_integer(x.dtype()) && node.has("direction"), "it takes integers and a direction");
  const auto shifted = [&](ScalarOp shift, const Value& v) {
    return cast(map(shift, {cast(v, bits), cast(node.input(1), bits)}), x.dtype());
  };
  if (node.choice("direction", {"LEFT", "RIGHT"}) == "LEFT") return shifted(ScalarOp::shift_left, x);
  if (is_unsigned(x.dtype())) return shifted(ScalarOp::shift_right, x);
  return where(is_negative(x), !shifted(ScalarOp::shift_right, !x), shifted(ScalarOp::shift_right, x));
}

Value lower_bit_cast(const NodeContext& node) {
  const Value& x = node.input(0);
  const DType to = dtype_from_code(node.integer("to"));
  require(size_of(to) == size_of(x.dtype()), "the two types differ in width");
  if (!is_float(to) && !is_float(x.dtype())) return cast(x, to);
  node.need_all_values({{to, x.shape()}});
  return constant(Tensor::copy_of(TensorView(to, x.shape(), known(x).bytes())));
}

Value lower_clip(const NodeContext& node) {
  Value x = node.input(0);
  if (node.has("min")) x = max(x, node.real("min"));
  if (node.has_input(1)) x = max(x, node.scalar_input(1));
  if (node.has("max")) x = min(x, node.real("max"));
  if (node.has_input(2)) x = min(x, node.scalar_input(2));
  return x;
}

Value lower_sign(const NodeContext& node) {
  const Value& x = node.input(0);
  const Value not_negative = where(is_positive(x), like(x, 1), x);
  return is_unsigned(x.dtype()) ? not_negative : where(is_negative(x), like(x, -1), not_negative);
}

Value lower_is_inf(const NodeContext& node) {
  const Value& x = node.input(0);
  Value result = full(DType::boolean, x.shape(), 0);
  if (node.flag("detect_positive", true)) result = result | equal(x, like(x, infinity));
  if (node.flag("detect_negative", true)) result = result | equal(x, like(x, -infinity));
  return result;
}

Value lower_leaky_relu(const NodeContext& node) {
  const Value& x = node.input(0);
  return where(is_negative(x), x * node.real("alpha", 0.01F), x);
}

Value lower_prelu(const NodeContext& node) {
  const Value& x = node.input(0);
  require(broadcast_shape(x.shape(), node.input(1).shape()) == x.shape(), "the slope does not broadcast to the input");
  return where(is_negative(x), x * node.input(1), x);
}

Value lower_celu(const NodeContext& node) {
  const Value& x = node.input(0);
  const double alpha = node.real("alpha", 1);
  return max(x, 0) + min((exp(x / alpha) - 1) * alpha, 0);
}

Value lower_selu(const NodeContext& node) {
  return elu(node.input(0), node.real("alpha", 1.67326319F)) * node.real("gamma", 1.05070102F);
}

Value lower_hard_sigmoid(const NodeContext& node) {
  return clamp(node.input(0) * node.real("alpha", 0.2F) + node.real("beta", 0.5F), 0, 1);
}

Value lower_thresholded_relu(const NodeContext& node) {
  const Value& x = node.input(0);
  return where(less(like(x, node.real("alpha", 1)), x), x, like(x, 0));
}

Value lower_shrink(const NodeContext& node) {
  const DType dtype = node.input(0).dtype();
  const Value x = cast(node.input(0), is_float(dtype) ? dtype : DType::f64);
  const double bias = node.real("bias", 0);
  const Value bound = like(x, node.real("lambd", 0.5F));
  return cast(where(less(x, -bound), x + bias, where(less(bound, x), x - bias, like(x, 0))), dtype);
}

Value converted(const NodeContext& node, DType dtype) {
  const NarrowType* narrow = narrow_type(node.integer("to", 0));
  if (narrow == nullptr) return cast_keeping_codes(node.input(0), dtype);
  return narrowed(node.input(0), *narrow, node.flag("saturate", true),
                  node.choice("round_mode", {"up", "down", "nearest"}));
}

Value with_bias(const NodeContext& node) { return node.has_input(1) ? node.input(0) + node.input(1) : node.input(0); }

}  // namespace

Operators elementwise_operators() {
  using enum ScalarOp;
  using N = const NodeContext&;
  constexpr Trait in_f32 = Trait::in_f32;
  return {
      {"Abs", direct<abs>},
      {"Acos", direct<acos>},
      {"Acosh", direct<acosh>},
      {"Add", direct<add>},
      {"And", direct<bit_and>},
      {"Asin", direct<asin>},
      {"Asinh", direct<asinh>},
      {"Atan", direct<atan>},
      {"Atanh", direct<atanh>},
      {"BitCast", lower_bit_cast, "to"},
      {"BitShift", lower_bit_shift, "direction"},
      {"BitwiseAnd", direct<bit_and>},
      {"BitwiseNot", direct<bit_not>},
      {"BitwiseOr", direct<bit_or>},
      {"BitwiseXor", direct<bit_xor>},
      {"Cast", +[](N n) { return converted(n, holding_dtype(n.integer("to"))); }, "to saturate round_mode"},
      {"CastLike", +[](N n) { return converted(n, n.input(1).dtype()); }, "saturate round_mode"},
      {"Ceil", direct<ceil>},
      {"Celu", lower_celu, "alpha", in_f32},
      {"Clip", lower_clip, "min max"},
      {"Cos", direct<cos>},
      {"Cosh", direct<cosh>},
      {"Div", direct<div>},
      {"Elu", +[](N n) { return elu(n.input(0), n.real("alpha", 1)); }, "alpha", in_f32},
      {"Equal", direct<equal>},
      {"Erf", direct<erf>},
      {"Exp", direct<exp>},
      {"Expm1", +[](N n) { return expm1(n.input(0)); }, "", in_f32},
      {"Floor", direct<floor>},
      {"GeGLU", +[](N n) { return anybatch::gelu(n.input(0), wants_tanh(n)) * n.input(1); }, "approximate", in_f32},
      {"Gelu", +[](N n) { return anybatch::gelu(n.input(0), wants_tanh(n)); }, "approximate", in_f32},
      {"Greater",
       +[](N n) {
         return map(less, {n.input(1), n.input(0)});
       }},
      {"GreaterOrEqual",
       +[](N n) {
         return map(less_equal, {n.input(1), n.input(0)});
       }},
      {"HardSigmoid", lower_hard_sigmoid, "alpha beta", in_f32},
      {"HardSwish", +[](N n) { return n.input(0) * clamp(n.input(0) * (1.0 / 6) + 0.5, 0, 1); }, "", in_f32},
      {"IsInf", lower_is_inf, "detect_negative detect_positive"},
      {"IsNaN", +[](N n) { return is_nan(n.input(0)); }},
      {"LeakyRelu", lower_leaky_relu, "alpha", in_f32},
      {"Less", direct<less>},
      {"LessOrEqual", direct<less_equal>},
      {"Log", direct<log>},
      {"Log1p", +[](N n) { return log1p(n.input(0)); }, "", in_f32},
      {"Max", chained<max>},
      {"Mean", +[](N n) { return chained<add>(n) / n.input_count(); }, "", in_f32},
      {"Min", chained<min>},
      {"Mish", +[](N n) { return n.input(0) * anybatch::tanh(softplus(n.input(0))); }, "", in_f32},
      {"Mod", lower_mod, "fmod", in_f32},
      {"Mul", direct<mul>},
      {"Neg", direct<neg>},
      {"Not", direct<bit_not>},
      {"Or", direct<bit_or>},
      {"Pow", lower_pow, "", in_f32},
      {"PRelu", lower_prelu},
      {"Reciprocal", +[](N n) { return 1 / n.input(0); }},
      {"Relu", +[](N n) { return anybatch::max(n.input(0), 0); }},
      {"Round", direct<round>},
      {"Selu", lower_selu, "alpha gamma", in_f32},
      {"Shrink", lower_shrink, "bias lambd", in_f32},
      {"Sigmoid", direct<sigmoid>},
      {"Sign", lower_sign},
      {"Sin", direct<sin>},
      {"Sinh", direct<sinh>},
      {"Softplus", +[](N n) { return softplus(n.input(0)); }, "", in_f32},
      {"Softsign", +[](N n) { return n.input(0) / (anybatch::abs(n.input(0)) + 1); }, "", in_f32},
      {"Sqrt", direct<sqrt>},
      {"Sub", direct<sub>},
      {"Sum", chained<add>, "", in_f32},
      {"SwiGLU", +[](N n) { return swish(n.input(0), n.real("alpha", 1)) * n.input(1); }, "alpha", in_f32},
      {"Swish", +[](N n) { return swish(n.input(0), n.real("alpha", 1)); }, "alpha", in_f32},
      {"Tan", direct<tan>},
      {"Tanh", direct<tanh>},
      {"ThresholdedRelu", lower_thresholded_relu, "alpha"},
      {"Where", direct<select>},
      {"Xor", direct<bit_xor>},
      {"com.microsoft:BiasGelu", +[](N n) { return anybatch::gelu(with_bias(n), false); }, "", in_f32},
      {"com.microsoft:FastGelu", +[](N n) { return anybatch::gelu(with_bias(n), true); }, "", in_f32},
      {"com.microsoft:Gelu", +[](N n) { return anybatch::gelu(n.input(0), false); }, "", in_f32},
      {"com.microsoft:QuickGelu", +[](N n) { return swish(n.input(0), n.real("alpha", 1.702F)); }, "alpha", in_f32},
  };
}

}  // namespace anybatch::onnx
