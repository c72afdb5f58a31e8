#include "onnx/ops/stored_weights.hpp"

#include <algorithm>
#include <cmath>

#include "base/system/mapped_file.hpp"

namespace anybatch::onnx {
namespace {

/// Integers whose zero is 0, with no scale yet.
StoredCodes unscaled(const Tensor& bytes, int bits, bool is_signed, int64_t count) {
  return {.format = {.bits = bits, .common_zero = is_signed ? 1 << (bits - 1) : 0},
          .axes = {{count}},
          .make =
              [bytes] {
                return CodeTensors{bytes, known(scalar(DType::f32, 1))};
              },
          .is_scaled = false,
          .is_signed = is_signed};
}

/// Kernels find the value of an 8-bit float from its fields, and so know no NaN or infinity.
bool are_finite(const Tensor& bytes, const std::vector<float>& values) {
  const std::string_view codes(reinterpret_cast<const char*>(bytes.bytes().data()), bytes.bytes().size());
  bool finite = true;
  for (std::size_t code = 0; code < values.size(); ++code)
    finite = finite && (std::isfinite(values[code]) || codes.find(static_cast<char>(code)) == std::string_view::npos);
  MappedFile::release(bytes.bytes());
  return finite;
}

std::optional<StoredCodes> unscaled_codes(const Value& codes) {
  if (const StoredCodes* stored = stored_codes(codes)) return stored->is_scaled ? std::nullopt : std::optional(*stored);
  if (!is_byte(codes.dtype())) return std::nullopt;
  const Tensor& tensor = known(codes);
  const Tensor bytes({DType::u8, tensor.shape(), tensor.bytes()}, std::make_shared<const Tensor>(tensor));
  return unscaled(bytes, 8, codes.dtype() == DType::i8, codes.size());
}

/// Gives each axis its step through the scales. False if those do not have the shape that they should.
bool lay_out_blocks(StoredCodes& stored, const Quantized& x, int64_t block) {
  if (x.axis == Quantized::per_tensor) return true;
  const Shape shape = x.codes.shape();
  Shape blocks = block == 0 ? Shape(shape.size(), 1) : shape;
  blocks[x.axis] = (shape[x.axis] - 1) / std::max<int64_t>(block, 1) + 1;
  const auto groups = stored.axes_by(shape);
  if (!groups || x.scale.shape() != Sizes(block == 0 ? Shape{shape[x.axis]} : blocks)) return false;
  const Strides strides = dense_strides(blocks);
  stored.axes.clear();
  for (int axis = 0; axis < x.codes.rank(); ++axis) {
    if (groups->at(axis).size() > 1) return false;
    for (StoredCodes::Axis each : groups->at(axis)) {
      if (axis == x.axis && block > 0) each.block = std::min(block, each.size);
      if (blocks[axis] > 1) each.block_stride = strides[axis];
      stored.axes.push_back(each);
    }
  }
  return true;
}

/// Scales that are 8-bit floats times one number, as NVFP4's and the microscaling formats' are, stay bytes.
std::function<Tensor()> take_scales(CodeFormat& format, const Value& scale) {
  const StoredCodes* stored = stored_codes(scale);
  if (stored == nullptr || stored->format.values.size() != 256 || stored->format.scale_type == DType::u8 ||
      !stored->is_dense() || stored->make().scales.size() > 1) {
    format.scale_type = scale.dtype();
    return [scale] { return known(made(scale)); };
  }
  const Value factor = real(reshape(constant(stored->make().scales), {}));
  format.scale_type = DType::u8;
  format.scale_values = known_floats(cast(vector_of(stored->format.values) * factor, scale.dtype()));
  return [make = stored->make] { return make().codes; };
}

}  // namespace

Value vector_of(const std::vector<float>& values) {
  return numbers(DType::f32, {values.begin(), values.end()}, {std::ssize(values)});
}

std::vector<float> known_floats(const Value& x) {
  const std::vector<double> values = known_reals(x);
  return {values.begin(), values.end()};
}

Value narrow_constant(const NarrowType& type, const Tensor& bytes, const Shape& shape, std::string name) {
  const auto make = [&type, bytes, shape] {
    Tensor values = decoded(type, bytes.bytes(), shape);
    MappedFile::release(bytes.bytes());
    return values;
  };
  if (shape.size() < 2 || element_count(shape) == 0) return constant(make());
  std::optional stored = unscaled(bytes, type.bits, type.held_as == DType::i8, element_count(shape));
  if (is_float(type.held_as)) {
    stored->format.values = values_of(type);
    stored->format.fraction_bits = type.fraction_bits;
    stored->format.exponent_bias = type.bias;
    if (!are_finite(bytes, stored->format.values)) stored.reset();
  }
  return lazy_constant({type.held_as, shape}, {std::move(name), make, std::move(stored)});
}

std::optional<StoredCodes> dequantized_codes(const Quantized& x, int64_t block) {
  if (!x.codes.is_constant() || !x.scale.is_constant() || !x.zero.is_constant() || x.codes.rank() < 2 ||
      x.codes.size() == 0 || block < 0 || !is_float(x.scale.dtype()) || x.scale.dtype() == DType::f64 ||
      x.zero.dtype() != x.codes.dtype() || (x.zero.size() != 1 && x.zero.shape() != x.scale.shape()))
    return std::nullopt;
  std::optional<StoredCodes> stored = unscaled_codes(x.codes);
  if (!stored || !lay_out_blocks(*stored, x, block)) return std::nullopt;

  CodeFormat& format = stored->format;
  const int raised_by = format.common_zero;
  const Value zeros = real(made(x.zero));
  const std::optional<Literal> zero = uniform_value(zeros);
  if (!is_byte(x.codes.dtype()) && (!zero || zero->real != 0)) return std::nullopt;
  if (!is_all(equal(zeros, clamp(zeros, -raised_by, (1 << format.bits) - 1 - raised_by)), 1)) return std::nullopt;
  const bool is_common = zero.has_value();
  if (is_common) format.common_zero += static_cast<int>(zero->real);
  if (!is_common) format.zero_type = DType::u8;

  stored->is_scaled = true;
  stored->make = [codes = stored->make, scales = take_scales(format, x.scale), zeros = x.zero, is_common, raised_by] {
    return CodeTensors{codes().codes, scales(), is_common ? Tensor() : known(cast(made(zeros), DType::u8) + raised_by)};
  };
  return stored;
}

Value fields_of(const Value& bytes, int bits) {
  require(bytes.dtype() == DType::u8 && bytes.rank() > 0, "packed codes must be uint8");
  if (bits == 8) return bytes;
  const Sizes shape = joined({sizes(bytes, 0, bytes.rank() - 1), {bytes.dim(-1) * (8 / bits)}});
  if (bytes.is_constant()) return constant(unpacked(known(bytes).bytes(), bits, shape));
  const Value shifts = cast(iota(8 / bits) * static_cast<double>(bits), DType::u8);
  const Value shifted = map(ScalarOp::shift_right, {unsqueeze(bytes, bytes.rank()), shifts});
  return reshape(shifted & like(bytes, (1 << bits) - 1), shape);
}

Value gather_from_table(const NodeContext& node, const Value& indices, int axis) {
  const Value& table = node.input(0);
  const StoredCodes* stored = axis == 0 ? stored_codes(table) : nullptr;
  const std::optional<BlockCodes> format = stored != nullptr ? stored->as_filters(table.shape()) : std::nullopt;
  if (!format) return gather(table, indices, axis);

  std::optional<CodeTensors> tensors;
  int parts = 0;
  const auto rows_of = [&](Tensor CodeTensors::*part) {
    const auto prepare = [&] { return constant((tensors ? *tensors : tensors.emplace(format->make())).*part); };
    return gather(node.prepared({0}, prepare, parts++), indices, 0);
  };
  const auto values_of = [](const Value& x, const std::vector<float>& values) {
    return values.empty() ? real(x) : gather(vector_of(values), cast(x, DType::i64), 0);
  };
  const int last = indices.rank();
  const auto whole_rows = [&](const Value& x) { return slice(x, last, 0, format->depth); };
  const auto for_each_code = [&](const Value& x) {
    return format->blocks() == 1 ? x : whole_rows(repeat(x, last, format->block));
  };
  Value rows = values_of(whole_rows(fields_of(rows_of(&CodeTensors::codes), format->bits)), format->values);
  rows = format->zero_type ? rows - for_each_code(real(rows_of(&CodeTensors::zeros))) : rows - format->common_zero;
  if (stored->is_scaled) rows = rows * for_each_code(values_of(rows_of(&CodeTensors::scales), format->scale_values));
  return reshape(cast(rows, table.dtype()), joined({indices.shape(), sizes(table, 1, table.rank())}));
}

}  // namespace anybatch::onnx
