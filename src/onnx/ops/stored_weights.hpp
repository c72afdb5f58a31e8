#pragma once

#include "builder/lazy_constants.hpp"
#include "onnx/narrow_types.hpp"
#include "onnx/ops/common.hpp"

// How lowerings make and read constants that stay in the few bits that they were stored in.
namespace anybatch::onnx {

inline Value real(const Value& x) { return cast(x, DType::f32); }

// A CodeFormat's tables as constants, and back.
Value vector_of(const std::vector<float>& values);
std::vector<float> known_floats(const Value& x);

/// `bytes` as the values of a narrow type. `name` stands for them among a model's constants.
Value narrow_constant(const NarrowType& type, const Tensor& bytes, const Shape& shape, std::string name);

/// The codes of what DequantizeLinear gives, if its operands are constants that fit each other and allow any.
std::optional<StoredCodes> dequantized_codes(const Quantized& x, int64_t block);

/// Each byte of the last axis as its fields, the lowest first.
Value fields_of(const Value& bytes, int bits);

/// A gather from the node's first input. Of a table that is stored in a few bits, only those rows are unpacked.
Value gather_from_table(const NodeContext& node, const Value& indices, int axis);

}  // namespace anybatch::onnx
