#include "onnx/ops/quantized.hpp"

#include "onnx/ops/pooling.hpp"
#include "onnx/ops/stored_weights.hpp"
#include "onnx/ops/windows.hpp"

namespace anybatch::onnx {
namespace {

Value wide(const Value& x) { return cast(x, DType::i32); }

/// A scale or zero point, shaped to broadcast over x: one number, one for each position of an axis, or one a block.
Value spread(const Value& parameter, const Value& x, int64_t axis, int64_t block) {
  if (parameter.size() == 1) return reshape(parameter, {});
  const int checked = checked_axis(axis, x.rank());
  Value shaped = block == 0 ? along(parameter, checked, x.rank())
                            : slice(repeat(parameter, checked, block), checked, 0, x.dim(checked));
  require(broadcast_shape(shaped.shape(), x.shape()) == x.shape(), "the scale does not fit the tensor");
  return shaped;
}

/// Quantizes a number that is already divided by the scale.
Value to_codes(const Value& steps, const Value& zero) {
  if (!is_integer(zero.dtype()) || size_of(zero.dtype()) > 2)
    throw unsupported("quantizing to {} is not supported", name_of(zero.dtype()));
  return saturate(is_all(zero, 0) ? steps : round(steps) + real(zero), zero.dtype());
}

Value quantize(const Value& x, const Value& scale, const Value& zero) { return to_codes(real(x) / real(scale), zero); }

Value dequantize(const Value& codes, const Value& scale, const Value& zero) {
  return (is_all(zero, 0) ? real(codes) : real(codes) - real(zero)) * real(scale);
}

/// Input i, or a zero of the codes' type.
Value zero_point(const NodeContext& node, int i, DType codes) {
  return node.has_input(i) ? node.input(i) : scalar(codes, 0);
}

Value lower_quantize(const NodeContext& node) {
  const Value& x = node.input(0);
  const int64_t asked = node.integer("output_dtype", 0);
  const auto fitted = [&](const Value& v) {
    return spread(v, x, node.integer("axis", 1), node.integer("block_size", 0));
  };
  const Value zero = fitted(zero_point(node, 2, asked == 0 ? DType::u8 : holding_dtype(asked)));
  const int64_t precision = node.integer("precision", 0);
  const DType division = precision == 0 ? node.input(1).dtype() : dtype_from_code(precision);
  Value steps = real(x) / real(fitted(node.input(1)));
  if (is_half(division)) steps = real(cast(steps, division));
  const NarrowType* narrow = narrow_type(asked);
  if (narrow == nullptr) return to_codes(steps, zero);
  if (!is_float(narrow->held_as)) return clamped(round(steps) + real(zero), *narrow);
  return narrowed(is_all(zero, 0) ? steps : steps + real(zero), *narrow, node.flag("saturate", true));
}

Operands lower_dequantize(const NodeContext& node) {
  return {dequantized(node, node.input(0), node.input(1), node.integer("axis", 1), node.integer("block_size", 0))};
}

Operands lower_dynamic_quantize(const NodeContext& node) {
  const Value& x = node.input(0);
  const Axes all = axis_range(0, x.rank());
  const Value low = min(reshape(reduce(ReduceOp::min, x, all), {}), 0);
  const Value high = max(reshape(reduce(ReduceOp::max, x, all), {}), 0);
  const Value scale = where(equal(low, high), like(x, 1), (high - low) / 255);
  const Value zero = saturate(-low / scale, DType::u8);
  return {quantize(x, scale, zero), scale, zero};
}

/// A sum of products of codes from which their zero points were taken, as two i32 parts. `offset` is constant where
/// the weights and zero points are, and can then join the bias.
struct Products {
  Value sum;
  Value offset;

  /// (sum + offset) * scale + bias, in one step.
  Value scaled(const Value& scale, const Value& bias = {}) const {
    const Value shift = real(offset) * scale;
    return map(ScalarOp::fma, {real(sum), scale, bias ? shift + real(bias) : shift});
  }
};

/// The kernels take signed weights, so unsigned ones and their zero points are both lowered by 128.
Value as_signed(const Value& codes) {
  require(is_byte(codes.dtype()), "the operands must be 8-bit integers");
  return codes.dtype() == DType::i8 ? codes : cast(wide(codes) - 128, DType::i8);
}

/// (x - x_zero) * (w - w_zero) = x * w - x * w_zero - x_zero * (w - w_zero), summed. The result is channels-last.
Products convolution_products(const NodeContext& node, const Quantized& x, const Quantized& w, int w_input,
                              int zero_input) {
  Geometry geometry = geometry_of(node, sizes(x.codes, 2, x.codes.rank()), kernel_of(node, w.codes));
  const int64_t groups = node.count("group", 1);
  const int64_t filters = w.codes.dim(0);
  const Value x_zero = reshape(x.zero, {});
  const Value weights = node.prepared({w_input}, [&] { return channels_last(as_signed(w.codes)); });
  const Value w_zero = wide(stretched(reshape(as_signed(w.zero), {w.zero.size()}), {filters}));
  Value image = channels_last(x.codes);
  require(is_byte(image.dtype()), "the operands must be 8-bit integers");
  if (!is_all(x_zero, 0)) {  // The kernels pad with code 0, but the real number 0 is the zero point.
    image = geometry.padded(image, 1, x_zero);
    geometry.before = geometry.after = Sizes(geometry.rank(), 0);
  }
  Value products = convolve(image, weights, geometry, groups);
  if (!is_all(w_zero, 0)) {
    const Value ones = full(DType::i8, joined({{groups}, sizes(weights, 1, weights.rank())}), 1);
    const Value window_sums = convolve(image, ones, geometry, groups);
    products =
        products - (groups == 1 ? window_sums : repeat(window_sums, image.rank() - 1, filters / groups)) * w_zero;
  }
  if (is_all(x_zero, 0)) return {products, scalar(DType::i32, 0)};
  const auto filter_sums = [&] {
    const int64_t taps = size_between(weights, 1, weights.rank());
    return pick(sum(wide(reshape(weights, {filters, taps})), {1}), 1, 0) - w_zero * static_cast<double>(taps);
  };
  return {products, -wide(x_zero) * node.prepared({w_input, zero_input}, filter_sums, 1)};
}

/// A scale or zero point of a product's left operand, which may have one for each row.
Value by_row(const Value& parameter) {
  if (parameter.size() == 1) return reshape(parameter, {});
  return parameter.rank() == 1 ? unsqueeze(parameter, 1) : parameter;
}
Value by_column(const Value& parameter) { return parameter.size() == 1 ? reshape(parameter, {}) : parameter; }

Products matrix_products(const NodeContext& node, const Quantized& a, const Quantized& b, int b_input, int zero_input) {
  // The right operand with its last two axes swapped, so that a matrix is in the form that `linear` takes.
  const auto filters = [stays = node.flag("transB") || b.codes.rank() < 2](const Value& x) {
    return as_signed(stays ? x : transposed(x));
  };
  const auto make = [filters, codes = b.codes] { return filters(codes); };
  const bool is_lazy = node.is_large() && b.codes.rank() == 2 && !b.codes.lazy();
  const Value right =
      is_lazy ? node.lazily({b_input}, filters(input(b.codes.type())).type(), make) : node.prepared({b_input}, make);
  const Value left = node.flag("transA") && a.codes.rank() > 1 ? transposed(a.codes) : a.codes;
  const Value b_zero = wide(by_column(as_signed(b.zero)));
  require(is_byte(left.dtype()), "the operands must be 8-bit integers");
  // A vector operand leaves no axis in the product, so the sums must not either.
  const bool matrices = left.rank() > 1 && right.rank() > 1;
  const auto row_sums = [&](const Value& x) {
    const Value sums = sum(wide(x), {x.rank() - 1});
    return matrices ? sums : pick(sums, x.rank() - 1, 0);
  };
  Value products = right.rank() == 2 ? linear(left, right) : matmul(left, right.rank() < 2 ? right : transposed(right));
  if (!is_all(b_zero, 0)) products = products - row_sums(left) * b_zero;
  if (is_all(a.zero, 0)) return {products, scalar(DType::i32, 0)};
  const auto column_sums = [&] {
    return (matrices ? transposed(row_sums(right)) : row_sums(right)) - b_zero * static_cast<double>(left.dim(-1));
  };
  return {products, -wide(by_row(a.zero)) * node.prepared({b_input, zero_input}, column_sums, matrices ? 1 : 2)};
}

/// Inputs i, i + 1 and i + 2.
Quantized triple(const NodeContext& node, int i) {
  return {node.input(i), node.input(i + 1), zero_point(node, i + 2, node.input(i).dtype())};
}

/// Input i with the zero point that is input i + 2.
Quantized unscaled(const NodeContext& node, int i) {
  return {node.input(i), {}, zero_point(node, i + 2, node.input(i).dtype())};
}

Value lower_conv_integer(const NodeContext& node) {
  const Products products = convolution_products(node, unscaled(node, 0), unscaled(node, 1), 1, 3);
  return channels_first(products.sum + products.offset);
}

Value lower_matmul_integer(const NodeContext& node) {
  const Products products = matrix_products(node, unscaled(node, 0), unscaled(node, 1), 1, 3);
  return products.sum + products.offset;
}

Value filter_scales(const Quantized& x, const Quantized& w) {
  return real(reshape(x.scale, {})) * real(stretched(reshape(w.scale, {w.scale.size()}), {w.codes.dim(0)}));
}

Value lower_qlinear_conv(const NodeContext& node) {
  const Quantized x = triple(node, 0);
  const Quantized w = triple(node, 3);
  Products products = convolution_products(node, x, w, 3, 5);
  if (node.has_input(8)) products.offset = products.offset + reshape(node.input(8), {w.codes.dim(0)});
  return channels_first(
      to_codes(products.scaled(filter_scales(x, w) / real(node.scalar_input(6))), node.scalar_input(7)));
}

Value product_scales(const Quantized& a, const Quantized& b) {
  return real(by_row(a.scale)) * real(by_column(b.scale));
}

Value lower_qlinear_matmul(const NodeContext& node) {
  const Quantized a = triple(node, 0);
  const Quantized b = triple(node, 3);
  const Value scale = product_scales(a, b) / real(by_row(node.input(6)));
  return to_codes(matrix_products(node, a, b, 3, 5).scaled(scale), by_row(node.input(7)));
}

Value lower_qgemm(const NodeContext& node) {
  const Quantized a = triple(node, 0);
  const Quantized b = triple(node, 3);
  Products products = matrix_products(node, a, b, 3, 5);
  if (node.has_input(6)) products.offset = products.offset + node.input(6);
  const Value scale = product_scales(a, b) * node.real("alpha", 1);
  if (!node.has_input(7)) return products.scaled(scale);
  return to_codes(products.scaled(scale / node.scalar_input(7)), node.scalar_input(8));
}

// com.microsoft's operators are their float namesakes between a dequantization and a quantization.
Value real_input(const NodeContext& node, int i) {
  const Quantized x = triple(node, i);
  return dequantize(x.codes, reshape(x.scale, {}), reshape(x.zero, {}));
}

/// Quantizes y by the scale that is input i and the zero point after it.
Value quantized_output(const NodeContext& node, int i, const Value& y, int like_input = 0) {
  return quantize(y, node.scalar_input(i), reshape(zero_point(node, i + 1, node.input(like_input).dtype()), {}));
}

template <Value (*pool)(const NodeContext&, const Value&)>
Value lower_qlinear_pool(const NodeContext& node) {
  const Value x = real_input(node, 0);
  return quantized_output(node, 3,
                          node.flag("channels_last") ? channels_last(pool(node, channels_first(x))) : pool(node, x));
}
Value global_pool(const NodeContext& /*node*/, const Value& x) { return global_average_pool(x); }

Value lower_qlinear_concat(const NodeContext& node) {
  std::vector<Value> parts{quantized_output(node, 0, real_input(node, 2), 2)};
  for (int i = 5; i < node.input_count(); i += 3) parts.push_back(quantized_output(node, 0, real_input(node, i), i));
  return concat(parts, node.axis(parts.front().rank()));
}

Value lower_qlinear_leaky_relu(const NodeContext& node) {
  const Value x = real_input(node, 0);
  return quantized_output(node, 3, where(is_negative(x), x * node.real("alpha", 0.01F), x));
}

Value lower_qlinear_conv_of_any_layout(const NodeContext& node) {
  if (!node.flag("channels_last")) return lower_qlinear_conv(node);
  Operands inputs{channels_first(node.input(0))};
  for (int i = 1; i < node.input_count(); ++i) inputs.push_back(node.operand(i));
  return channels_last(node.as("QLinearConv", inputs));
}

Value lower_qlinear_softmax(const NodeContext& node) {
  const Value x = real_input(node, 0);
  const int axis = node.axis(x.rank(), -1);
  return quantized_output(node, 3, softmax(x, axis_range(axis, node.integer("opset") >= 13 ? axis + 1 : x.rank())));
}

/// Whether both of the node's first inputs were dequantized, the second by one scale or one along `weight_axis`.
bool suits_integers(const NodeContext& node, int weight_axis) {
  const auto& x = node.operand(0).quantized;
  const auto& w = node.operand(1).quantized;
  // Weights that are not constant have no integer kernel, and neither does an empty product.
  return x && w && w->codes.is_constant() && x->codes.size() > 0 && x->axis == Quantized::per_tensor &&
         (w->axis == Quantized::per_tensor || w->axis == weight_axis);
}

}  // namespace

std::optional<Value> convolution_of_dequantized(const NodeContext& node) {
  if (!suits_integers(node, 0)) return std::nullopt;
  const Quantized& x = *node.operand(0).quantized;
  const Quantized& w = *node.operand(1).quantized;
  const Value bias = node.has_input(2) ? reshape(node.input(2), {w.codes.dim(0)}) : Value();
  const Value y = convolution_products(node, x, w, 1, 1).scaled(filter_scales(x, w), bias);
  return channels_first(cast(y, node.input(0).dtype()));
}

std::optional<Value> product_of_dequantized(const NodeContext& node) {
  if (node.input(1).rank() != 2 || !suits_integers(node, node.flag("transB") ? 0 : 1)) return std::nullopt;
  const Quantized& a = *node.operand(0).quantized;
  const Quantized& b = *node.operand(1).quantized;
  const Value bias = node.has_input(2) ? node.input(2) : Value();
  return cast(matrix_products(node, a, b, 1, 1).scaled(product_scales(a, b), bias), node.input(0).dtype());
}

Operand dequantized(const NodeContext& node, const Value& codes, const Value& scale, int64_t axis, int64_t block) {
  const Value zero = zero_point(node, 2, codes.dtype());
  const int64_t asked = node.integer("output_dtype", 0);
  const DType dtype = asked == 0 ? scale.dtype() : dtype_from_code(asked);
  const auto values = [=] {
    const auto fitted = [&](const Value& parameter) { return spread(made(parameter), codes, axis, block); };
    return cast(dequantize(made(codes), fitted(scale), fitted(zero)), dtype);
  };
  const bool per_tensor = scale.size() == 1 && zero.size() == 1;
  const Quantized parts{codes, scale, zero, per_tensor ? Quantized::per_tensor : checked_axis(axis, codes.rank())};
  // Widened, plain 8-bit integers suit the fastest kernels and take folded scales.
  const bool stays_small = is_float(dtype) && (codes.lazy() || block != 0 || node.is_large());
  const std::optional<StoredCodes> stored = stays_small ? dequantized_codes(parts, block) : std::nullopt;
  Operand result = stored ? node.lazily({0, 1, 2}, {dtype, codes.shape()}, values, stored) : values();
  if (block == 0 && is_byte(codes.dtype()) && zero.dtype() == codes.dtype())
    result.quantized = std::make_shared<const Quantized>(parts);
  return result;
}

Operators quantized_operators() {
  using N = const NodeContext&;
  constexpr std::string_view convolving = "auto_pad dilations group kernel_shape pads strides";
  constexpr Trait quantized = Trait::quantized;
  constexpr Trait product = Trait::multiplies | quantized;
  return {
      {"ConvInteger", lower_conv_integer, convolving, product, {}, convolution_work<1>},
      {"DequantizeLinear", lower_dequantize, "axis block_size output_dtype", quantized},
      {"DynamicQuantizeLinear", lower_dynamic_quantize, "", quantized | Trait::finds_scale},
      {"MatMulInteger", lower_matmul_integer, "", product, {}, product_work<1>},
      {"QLinearConv", lower_qlinear_conv, convolving, product, {}, convolution_work<3>},
      {"QLinearMatMul", lower_qlinear_matmul, "", product, {}, product_work<3>},
      {"QuantizeLinear", lower_quantize, "axis block_size output_dtype precision saturate", quantized},
      {"com.microsoft:DequantizeLinear", lower_dequantize, "axis", quantized},
      {"com.microsoft:QGemm", lower_qgemm, "alpha transA transB", product, {}, product_work<3>},
      {"com.microsoft:QLinearAdd", +[](N n) { return quantized_output(n, 6, real_input(n, 0) + real_input(n, 3)); }, "",
       quantized},
      {"com.microsoft:QLinearAveragePool", lower_qlinear_pool<average_pool>,
       "auto_pad ceil_mode channels_last count_include_pad kernel_shape pads strides", quantized},
      {"com.microsoft:QLinearConcat", lower_qlinear_concat, "axis", quantized},
      {"com.microsoft:QLinearConv", lower_qlinear_conv_of_any_layout,
       "auto_pad channels_last dilations group kernel_shape pads strides", product},
      {"com.microsoft:QLinearGlobalAveragePool", lower_qlinear_pool<global_pool>, "channels_last", quantized},
      {"com.microsoft:QLinearLeakyRelu", lower_qlinear_leaky_relu, "alpha", quantized},
      {"com.microsoft:QLinearMul", +[](N n) { return quantized_output(n, 6, real_input(n, 0) * real_input(n, 3)); }, "",
       quantized},
      {"com.microsoft:QLinearSigmoid", +[](N n) { return quantized_output(n, 3, sigmoid(real_input(n, 0))); }, "",
       quantized},
      {"com.microsoft:QLinearSoftmax", lower_qlinear_softmax, "axis opset", quantized},
      {"com.microsoft:QLinearWhere",
       +[](N n) { return quantized_output(n, 7, where(n.input(0), real_input(n, 1), real_input(n, 4)), 1); }, "",
       quantized},
      {"com.microsoft:QuantizeLinear", lower_quantize, "axis", quantized},
  };
}

}  // namespace anybatch::onnx
