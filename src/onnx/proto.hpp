#pragma once

#include <functional>
#include <variant>

#include "onnx/model.hpp"

// The messages of onnx.proto, with the fields that affect what a model computes.
namespace anybatch::onnx {

/// The type for a TensorProto.DataType, or a refusal that names it.
DType dtype_from_code(int64_t code);
/// The same, but a narrow type gives the one that holds its values.
DType holding_dtype(int64_t code);
std::string_view name_of_code(int64_t code);

struct TensorProto {
  std::string name;
  int64_t type_code = 0;
  Shape shape;
  Bytes data;

  /// Shares `data` if that is aligned.
  Tensor load() const;
};

struct GraphProto;

/// Empty for the kinds that no supported operator reads.
using AttributeValue =
    std::variant<std::monostate, int64_t, float, std::string, TensorProto, std::shared_ptr<const GraphProto>,
                 std::vector<int64_t>, std::vector<float>, std::vector<std::string>>;

struct AttributeProto {
  AttributeValue value;
  std::string reference;  ///< In a function's body, the caller's attribute that this stands for.
};
using Attributes = std::map<std::string, std::shared_ptr<const AttributeProto>, std::less<>>;

struct NodeProto {
  std::string name;
  std::string type;
  std::string domain;  ///< Empty for the standard one.
  std::string overload;
  std::vector<std::string> inputs;
  std::vector<std::string> outputs;
  Attributes attributes;
};

struct ValueInfoProto {
  std::string name;
  std::string_view other_kind;  ///< Such as "a sequence", if it is not a tensor.
  int64_t type_code = 0;
  std::optional<std::vector<Dim>> dims;
};

struct GraphProto {
  std::vector<NodeProto> nodes;
  std::vector<TensorProto> initializers;
  std::vector<ValueInfoProto> inputs;
  std::vector<ValueInfoProto> outputs;
};

struct FunctionProto {
  std::string name;
  std::string domain;
  std::string overload;
  std::optional<int64_t> opset;
  std::vector<std::string> inputs;
  std::vector<std::string> outputs;
  Attributes defaults;
  std::vector<NodeProto> nodes;
};

struct ModelProto {
  std::optional<int64_t> opset;  ///< Of the standard domain.
  std::optional<GraphProto> graph;
  std::vector<FunctionProto> functions;
};

/// Gives the whole of the external file at a location.
using ExternalReader = std::function<Bytes(const std::string& location)>;

/// None if the bytes are not a protocol buffer that has ONNX's fields.
std::optional<ModelProto> decode_model(const Bytes& bytes, const ExternalReader& external);
/// From the bytes of one function, or of a model that has some.
std::vector<FunctionProto> decode_functions(const Bytes& bytes);

}  // namespace anybatch::onnx
