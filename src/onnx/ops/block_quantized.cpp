#include "onnx/ops/quantized.hpp"
#include "onnx/ops/stored_weights.hpp"

// Weights of a few bits with a scale for each block of them, as ONNX Runtime and ModelOpt write them.
namespace anybatch::onnx {
namespace {

/// In a type that kernels take.
Value kept_scales(const Value& scales) { return is_half(scales.dtype()) ? scales : real(scales); }

int bits_of(const NodeContext& node) {
  const int64_t bits = node.integer("bits", 4);
  if (bits != 2 && bits != 4 && bits != 8) throw unsupported("bits={} is not supported", bits);
  return static_cast<int>(bits);
}

double work_of_product(const NodeContext& node) {
  return static_cast<double>(node.input(0).size()) * static_cast<double>(node.count("N"));
}

double work_of_filters(const NodeContext& node) {
  return static_cast<double>(node.input(0).size()) * static_cast<double>(node.input_of_rank(1, 2).dim(0));
}

/// In the type of the first input. The bias is input `bias`, if that is given.
Value product_with_bias(const NodeContext& node, const Value& x, const Value& filters, int bias) {
  const Value y = linear(widened(x), widened(filters));
  return cast(node.has_input(bias) ? y + widened(node.input(bias)) : y, node.input(0).dtype());
}

/// The weights of a MatMulNBits.
struct FewBits {
  explicit FewBits(const NodeContext& node)
      : bits(bits_of(node)),
        filters(node.count("N")),
        depth(node.count("K")),
        block(node.count("block_size")),
        blocks(ceil_div(depth, block)),
        bytes(reshape(node.input(1), {filters, blocks * (block * bits / 8)})),
        scales(reshape(node.input(2), {filters, blocks})) {
    require(bytes.dtype() == DType::u8 && block * bits % 32 == 0, "the codes must be uint8, in blocks of 16 or more");
    if (node.has_input(3)) {
      const bool is_packed = node.input(3).dtype() == DType::u8;
      given_zeros = reshape(node.input(3), {filters, is_packed ? ceil_div(blocks * bits, 8) : blocks});
    }
    if (node.has_input(4)) block_of_feature = wrap_indices(slice(node.input_of_rank(4, 1), 0, 0, depth), blocks);
  }

  Value zeros() const {
    if (given_zeros == Value()) return full(DType::f32, {1, blocks}, 1 << (bits - 1));
    return real(slice(given_zeros.dtype() == DType::u8 ? fields_of(given_zeros, bits) : given_zeros, 1, 0, blocks));
  }

  Value values() const {
    const Value codes = real(reshape(fields_of(bytes, bits), {filters, blocks, block}));
    const auto flat = [&](const Value& x) { return slice(reshape(x, {filters, blocks * block}), 1, 0, depth); };
    if (block_of_feature == Value()) return flat((codes - unsqueeze(zeros(), 2)) * unsqueeze(real(scales), 2));
    return (flat(codes) - gather(zeros(), block_of_feature, 1)) * gather(real(scales), block_of_feature, 1);
  }

  std::optional<StoredCodes> codes() const {
    if (block_of_feature) return std::nullopt;
    CodeFormat format{.bits = bits, .scale_type = kept_scales(scales).dtype(), .common_zero = 1 << (bits - 1)};
    if (given_zeros) format.zero_type = given_zeros.dtype() == DType::u8 ? DType::u8 : DType::f32;
    const auto make = [*this, zero_type = format.zero_type] {
      return CodeTensors{known(bytes), known(kept_scales(scales)),
                         zero_type ? known(cast(zeros(), *zero_type)) : Tensor()};
    };
    return StoredCodes{format, {{filters, blocks * block, 1, blocks}, {depth, 1, block, 1}}, make};
  }

  int bits;
  int64_t filters;
  int64_t depth;
  int64_t block;
  int64_t blocks;
  Value bytes;
  Value scales;
  Value given_zeros;       ///< Null if each is the middle code.
  Value block_of_feature;  ///< Null if the features are in order.
};

/// accuracy_level only allows less exact arithmetic, which here is the choice of the option `precision`.
Value lower_matmul_n_bits(const NodeContext& node) {
  if (node.flag("weight_prepacked")) throw unsupported("weights that are packed for one GPU are not supported");
  const FewBits weights(node);
  const Value filters = node.lazily(
      {1, 2, 3, 4}, {DType::f32, {weights.filters, weights.depth}}, [weights] { return weights.values(); },
      weights.codes());
  return product_with_bias(node, node.input(0), filters, 5);
}

Value lower_matmul_fp8(const NodeContext& node) {
  const Value filters = node.as("DequantizeLinear", {node.input_of_rank(1, 2), node.input_of_rank(2, 2)},
                                {{"axis", int64_t{1}}, {"block_size", node.count("block_size", 128)}});
  if (!node.has_input(3)) return product_with_bias(node, node.input(0), filters, 4);
  const Value scale = real(node.scalar_input(3));
  const Value rounded = narrowed(real(node.input(0)) / scale, *narrow_type(float8_e4m3), true) * scale;
  return product_with_bias(node, rounded, filters, 4);
}

/// NVFP4 whose codes and scales are given as plain bytes. Input 4 is for kernels that round the other operand too.
Value lower_matmul_fp4(const NodeContext& node) {
  const Value& bytes = node.input_of_rank(1, 2);
  const Value& scale_codes = node.input(2);
  const int64_t filters = bytes.dim(0);
  const int64_t depth = 2 * bytes.dim(1);
  const int64_t block = node.count("block_size", 16);
  const int64_t blocks = ceil_div(depth, block);
  require(bytes.dtype() == DType::u8 && scale_codes.type() == Type{DType::u8, {filters, blocks}},
          "the codes and the scales must be uint8, with a scale for each block");
  const Value values = vector_of(values_of(*narrow_type(float4_e2m1)));
  const Value scale_values = vector_of(values_of(*narrow_type(float8_e4m3))) * real(node.scalar_input(3));
  const auto dequantize = [=] {
    const Value scales = gather(scale_values, cast(scale_codes, DType::i64), 0);
    return gather(values, cast(fields_of(bytes, 4), DType::i64), 0) *
           gather(scales, iota(depth) / static_cast<double>(block), 1);
  };
  const StoredCodes stored{
      .format = {.values = known_floats(values), .scale_type = DType::u8, .scale_values = known_floats(scale_values)},
      .axes = {{filters, depth, 1, blocks}, {depth, 1, block, 1}},
      .make = [=] {
        return CodeTensors{known(bytes), known(scale_codes)};
      }};
  return product_with_bias(node, node.input(0),
                           node.lazily({1, 2, 3}, {DType::f32, {filters, depth}}, dequantize, stored), 5);
}

/// The two codebooks of bitsandbytes: 4-bit floats, and the quantiles of a normal distribution.
Value codebook(int64_t kind) {
  if (kind != 0 && kind != 1) throw unsupported("quant_type={} is not supported", kind);
  if (kind == 0) {
    const Value magnitudes = numbers(DType::f32, {0, 0.0625, 8, 12, 4, 6, 2, 3}, {8}) / 12;
    return concat({magnitudes, -magnitudes}, 0);
  }
  return numbers(
      DType::f32,
      {-1, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635, -0.18477343022823334,
       -0.09105003625154495, 0, 0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
       0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1},
      {16});
}

/// The blocks run on from one row of the weights into the next, and a byte's high half comes first.
Value lower_matmul_bnb4(const NodeContext& node) {
  const Shape shape{node.count("N"), node.count("K")};
  const int64_t count = element_count(shape);
  const int64_t block = node.count("block_size");
  const Value values = codebook(node.integer("quant_type"));
  const Value bytes = reshape(node.input(1), {node.input(1).size(), 1});
  const Value scales = kept_scales(node.input_of_rank(2, 1));
  require(bytes.dtype() == DType::u8 && bytes.size() >= ceil_div(count, 2) && scales.size() >= ceil_div(count, block),
          "it needs uint8 codes and scales for N times K weights");
  const auto dequantize = [=] {
    const Value halves = reversed(fields_of(bytes, 4), 1);
    const Value codes = cast(slice(reshape(halves, {halves.size()}), 0, 0, count), DType::i64);
    return reshape(gather(values, codes, 0) * gather(real(scales), iota(count) / static_cast<double>(block), 0), shape);
  };
  const StoredCodes stored{.format = {.values = known_floats(values), .scale_type = scales.dtype()},
                           .axes = {{count, 1, block, 1}},
                           .make =
                               [=] {
                                 return CodeTensors{known(bytes), known(scales)};
                               },
                           .has_high_bits_first = true};
  const Value weights = node.lazily({1, 2}, {DType::f32, shape}, dequantize, stored);
  const Value y = linear(widened(node.input(0)), node.flag("transB", true) ? weights : transposed(weights));
  return cast(y, node.input(0).dtype());
}

/// Only the rows that are asked for are unpacked and scaled. An index that is out of range gives zeros.
Value lower_gather_blocks(const NodeContext& node) {
  const Value& data = node.input(0);
  const Value& scales = node.input_of_rank(2, data.rank());
  const int axis = checked_axis(node.integer("gather_axis", 0), data.rank());
  const int blocked = checked_axis(node.integer("quantize_axis", 1), data.rank());
  const bool is_packed = !node.has("data_type");  // The linker sets that for the narrow types.
  const int bits = is_packed ? bits_of(node) : 8;
  require(bits == 8 || (axis != blocked && axis < data.rank() - 1), "packed codes cannot be gathered along that axis");
  const Size block = node.integer("block_size", 128) == 0 ? data.dim(blocked) : Size(node.count("block_size", 128));

  const Value given = cast(node.input(1), DType::i64);
  const Value counted = where(is_negative(given), given + data.dim(axis), given);
  const Value inside = less_equal(like(counted, 0), counted) & less(counted, size_as(DType::i64, data.dim(axis)));
  const Value indices = wrap_indices(where(inside, counted, like(given, 0)), data.dim(axis));
  const auto unpacked_rows = [&](const Value& rows) {
    return real(bits < 8 && rows.dtype() == DType::u8 ? fields_of(rows, bits) : rows);
  };
  const Value codes = unpacked_rows(gather_from_table(node, indices, axis));
  const int blocked_now = blocked > axis ? blocked + indices.rank() - 1 : blocked;
  const auto for_each_code = [&](const Value& parameter) {
    const Value at = parameter.dim(axis) == 1 ? indices * 0.0
                     : axis == blocked        ? indices / static_cast<double>(block)
                                              : indices;
    Value rows = unpacked_rows(gather(parameter, wrap_indices(at, parameter.dim(axis)), axis));
    if (axis != blocked) rows = repeat(rows, blocked_now, block);
    for (int i = 0; i < rows.rank(); ++i) {
      if (rows.dim(i) > codes.dim(i)) rows = slice(rows, i, 0, codes.dim(i));
    }
    return rows;
  };
  const Value zeros = node.has_input(3) ? for_each_code(node.input_of_rank(3, data.rank()))
                                        : like(codes, is_packed ? 1 << (bits - 1) : 0);
  const Value wanted = reshape(inside, joined({inside.shape(), Sizes(data.rank() - 1 - axis, 1)}));
  return cast(where(wanted, (codes - zeros) * for_each_code(scales), like(codes, 0)), scales.dtype());
}

/// Until ModelOpt's exporter packs them, weights are floats that stand for their nearest 4-bit multiples of the scale.
Operands lower_modelopt_dequantize(const NodeContext& node) {
  const Value& x = node.input(0);
  if (!is_float(x.dtype()) || node.has("data_type")) {
    return node.all_as("DequantizeLinear", {x, node.operand(1), node.optional(2)});
  }
  const Value scale = real(node.input(1));
  require(broadcast_shape(scale.shape(), x.shape()) == x.shape(), "the scale does not fit the tensor");
  const Value steps = where(is_positive(scale), round(real(x) / scale), like(scale, 0));
  return {cast(clamp(steps, -8, 7) * scale, x.dtype())};
}

Value lower_fp8_quantize(const NodeContext& node) {
  return node.as("QuantizeLinear", {node.operand(0), node.operand(1)}, {{"output_dtype", float8_e4m3}});
}

Value lower_fp8_dequantize(const NodeContext& node) {
  if (!is_float(node.input(0).dtype()))
    throw unsupported("its input must be 8-bit floats, not {}", name_of(node.input(0).dtype()));
  return node.as("DequantizeLinear", {node.operand(0), node.operand(1)});
}

/// Quantizes a tensor in blocks, each by a scale that suits its own largest magnitude.
class DynamicBlocks {
 public:
  DynamicBlocks(const NodeContext& node, int64_t usual_block)
      : x_(real(node.input(0))), axis_(node.axis(x_.rank(), -1)) {
    const int64_t block = node.count("block_size", usual_block);
    require(x_.dim(axis_) % block == 0, "the blocks must fill the axis");
    const Sizes both{x_.dim(axis_) / block, block};
    blocks_ = reshape(x_, joined({sizes(x_, 0, axis_), both, sizes(x_, axis_ + 1, x_.rank())}));
  }

  /// NVFP4: E2M1 codes, and E4M3 scales that stand for themselves times `factor`.
  std::pair<Value, Value> in_fp4(const Value& factor) const {
    const NarrowType& type = *narrow_type(float4_e2m1);
    const Value scales = narrowed(largest() / type.largest / factor, *narrow_type(float8_e4m3), true);
    return {codes(type, scales * factor), pick(scales, axis_ + 1, 0)};
  }

  /// MXFP8: E4M3 codes, and the least powers of two that keep them in range.
  std::pair<Value, Value> in_fp8() const {
    const NarrowType& type = *narrow_type(float8_e4m3);
    const Value scales = narrowed(largest() / type.largest, *narrow_type(float8_e8m0), true, "up");
    return {codes(type, scales), pick(scales, axis_ + 1, 0)};
  }

  Value product_of(const Value& codes, const Value& scales) const {
    return reshape(reshape(codes, blocks_.shape()) * unsqueeze(scales, axis_ + 1), x_.shape());
  }

 private:
  Value largest() const { return reduce(ReduceOp::max, abs(blocks_), {axis_ + 1}); }
  Value codes(const NarrowType& type, const Value& scales) const {
    const Value steps = where(equal(scales, like(scales, 0)), like(scales, 0), blocks_ / scales);
    return reshape(narrowed(steps, type, true), x_.shape());
  }

  Value x_;
  int axis_;
  Value blocks_;
};

void require_type(const NodeContext& node, std::string_view attribute, int64_t code) {
  if (node.integer(attribute, code) != code) throw unsupported("its {} must be {}", attribute, name_of_code(code));
}

Operands lower_fp4_dynamic_quantize(const NodeContext& node) {
  require_type(node, "scale_type", float8_e4m3);
  const auto [codes, scales] = DynamicBlocks(node, 16).in_fp4(real(node.scalar_input(1)));
  return {codes, scales};
}

/// Until ModelOpt's exporter packs them, weights are floats. The largest block takes the largest scale.
Value lower_fp4_round_trip(const NodeContext& node) {
  const Value& x = node.input(0);
  const Value largest = reshape(reduce(ReduceOp::max, abs(real(x)), axis_range(0, x.rank())), {});
  const Value share = largest / narrow_type(float4_e2m1)->largest / narrow_type(float8_e4m3)->largest;
  const Value factor = where(equal(share, like(share, 0)), like(share, 1), share);
  const DynamicBlocks blocks(node, 16);
  const auto [codes, scales] = blocks.in_fp4(factor);
  return cast(blocks.product_of(codes, scales * factor), x.dtype());
}

Operands lower_mxfp8_dynamic_quantize(const NodeContext& node) {
  require_type(node, "output_dtype", float8_e4m3);
  const auto [codes, scales] = DynamicBlocks(node, 32).in_fp8();
  return {codes, scales};
}

/// Weights are floats until ModelOpt's exporter packs them, and their scales' exponents are then plain bytes.
Value lower_mxfp8_dequantize(const NodeContext& node) {
  if (!node.has("data_type")) {  // The linker sets that for the narrow types.
    require(is_float(node.input(0).dtype()) && is_all(node.input(1), 1), "its input must be 8-bit floats");
    const DynamicBlocks blocks(node, 32);
    const auto [codes, scales] = blocks.in_fp8();
    return cast(blocks.product_of(codes, scales), dtype_from_code(node.integer("output_dtype", 1)));
  }
  Value scales = node.input(1);
  if (scales.dtype() == DType::u8) {
    scales = narrow_constant(*narrow_type(float8_e8m0), known(scales), scales.shape(), "scales of " + node.node().name);
  }
  return dequantized(node, node.input(0), scales, node.integer("axis", -1), node.count("block_size", 32)).tensor;
}

}  // namespace

Operators block_quantized_operators() {
  constexpr Trait plugin = Trait::any_domain | Trait::quantized;
  return {
      {"TRT_FP4DynamicQuantize", lower_fp4_dynamic_quantize, "axis block_size scale_type", plugin},
      {"TRT_FP4QDQ", lower_fp4_round_trip, "block_size", plugin},
      {"TRT_FP8DequantizeLinear", lower_fp8_dequantize, "axis", plugin},
      {"TRT_FP8QuantizeLinear", lower_fp8_quantize, "axis", plugin},
      {"TRT_MXFP8DequantizeLinear", lower_mxfp8_dequantize, "axis block_size output_dtype", plugin},
      {"TRT_MXFP8DynamicQuantize", lower_mxfp8_dynamic_quantize, "axis block_size output_dtype", plugin},
      {"com.microsoft:GatherBlockQuantized", lower_gather_blocks, "bits block_size gather_axis quantize_axis"},
      {"com.microsoft:MatMulBlockQuantizedFp4Weight",
       lower_matmul_fp4,
       "block_size",
       Trait::multiplies,
       {},
       work_of_filters},
      {"com.microsoft:MatMulBlockQuantizedFp8Weight",
       lower_matmul_fp8,
       "block_size",
       Trait::multiplies,
       {},
       work_of_filters},
      {"com.microsoft:MatMulBnb4",
       lower_matmul_bnb4,
       "K N block_size quant_type training_mode transB",
       Trait::multiplies,
       {},
       work_of_product},
      {"com.microsoft:MatMulNBits",
       lower_matmul_n_bits,
       "K N accuracy_level bits block_size weight_prepacked",
       Trait::multiplies,
       {},
       work_of_product},
      {"trt:DequantizeLinear", lower_modelopt_dequantize, "axis block_size"},
  };
}

}  // namespace anybatch::onnx
