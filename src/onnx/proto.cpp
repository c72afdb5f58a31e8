#include "onnx/proto.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <charconv>
#include <cstring>
#include <protozero/pbf_reader.hpp>

#include "onnx/limits.hpp"
#include "onnx/metadata.hpp"
#include "onnx/narrow_types.hpp"
#include "onnx/refusals.hpp"

namespace anybatch::onnx {
namespace {

static_assert(std::endian::native == std::endian::little, "ONNX's raw data is used in place");

struct ElementType {
  std::string_view name;
  std::optional<DType> dtype;
};

/// By TensorProto.DataType.
constexpr auto element_types = std::to_array<ElementType>({{"undefined"},
                                                           {"float", DType::f32},
                                                           {"uint8", DType::u8},
                                                           {"int8", DType::i8},
                                                           {"uint16", DType::u16},
                                                           {"int16", DType::i16},
                                                           {"int32", DType::i32},
                                                           {"int64", DType::i64},
                                                           {"string"},
                                                           {"bool", DType::boolean},
                                                           {"float16", DType::f16},
                                                           {"double", DType::f64},
                                                           {"uint32", DType::u32},
                                                           {"uint64", DType::u64},
                                                           {"complex64"},
                                                           {"complex128"},
                                                           {"bfloat16", DType::bf16},
                                                           {"float8e4m3fn"},
                                                           {"float8e4m3fnuz"},
                                                           {"float8e5m2"},
                                                           {"float8e5m2fnuz"},
                                                           {"uint4"},
                                                           {"int4"},
                                                           {"float4e2m1"},
                                                           {"float8e8m0"},
                                                           {"uint2"},
                                                           {"int2"},
                                                           {"float6e2m3"},
                                                           {"float6e3m2"}});

std::optional<DType> find_dtype(int64_t code) {
  return code >= 0 && code < std::ssize(element_types) ? element_types.at(code).dtype : std::nullopt;
}

/// A reader that checks each field's wire type, which protozero only asserts.
class Message {
 public:
  explicit Message(std::string_view bytes) : reader_(bytes.data(), bytes.size()) {}

  bool next() { return reader_.next(); }
  unsigned field() const { return reader_.tag(); }
  void skip() { reader_.skip(); }

  int64_t integer() { return expecting(Wire::varint).get_int64(); }
  float real() { return expecting(Wire::fixed32).get_float(); }
  std::string_view bytes() {
    const protozero::data_view view = expecting(Wire::length_delimited).get_view();
    return {view.data(), view.size()};
  }
  Message message() { return Message(bytes()); }

  // A repeated number may come packed or one at a time.
  void append(std::vector<int64_t>& values) {
    if (!packed()) return values.push_back(integer());
    for (const int64_t value : reader_.get_packed_int64()) values.push_back(value);
  }
  void append(std::vector<float>& values) {
    if (!packed()) return values.push_back(real());
    for (const float value : reader_.get_packed_float()) values.push_back(value);
  }
  void append(std::vector<double>& values) {
    if (!packed()) return values.push_back(expecting(Wire::fixed64).get_double());
    for (const double value : reader_.get_packed_double()) values.push_back(value);
  }

 private:
  using Wire = protozero::pbf_wire_type;

  bool packed() const { return reader_.wire_type() == Wire::length_delimited; }
  protozero::pbf_reader& expecting(Wire wire) {
    if (reader_.wire_type() != wire) throw protozero::unknown_pbf_wire_type_exception();
    return reader_;
  }

  protozero::pbf_reader reader_;
};

std::string domain_named(std::string_view name) { return std::string(name == "ai.onnx" ? "" : name); }

/// The first `width` bytes of each number, which for an integer are its low ones.
template <class T>
Bytes pack(const std::vector<T>& numbers, std::size_t width = sizeof(T)) {
  std::string bytes(numbers.size() * width, '\0');
  for (std::size_t i = 0; i < numbers.size(); ++i) std::memcpy(&bytes[i * width], &numbers[i], width);
  return Bytes::owning(std::move(bytes));
}

void read_opset(Message m, std::optional<int64_t>& standard) {
  std::string domain;
  int64_t version = 0;
  while (m.next()) {
    switch (m.field()) {
      case 1: domain = domain_named(m.bytes()); break;
      case 2: version = m.integer(); break;
      default: m.skip();
    }
  }
  if (domain.empty()) standard = version;
}

Dim read_dim(Message m) {
  Dim dim;
  while (m.next()) {
    switch (m.field()) {
      case 1: dim.size = m.integer(); break;
      case 2: dim.symbol = m.bytes(); break;
      default: m.skip();
    }
  }
  // Some exporters write a free size as -1, or name every free size "?".
  if (dim.size && *dim.size < 0) dim.size.reset();
  if (dim.symbol == "?") dim.symbol.clear();
  return dim;
}

std::vector<Dim> read_dims(Message m) {
  std::vector<Dim> dims;
  while (m.next()) {
    if (m.field() == 1) {
      dims.push_back(read_dim(m.message()));
    } else {
      m.skip();
    }
  }
  return dims;
}

void read_tensor_type(Message m, ValueInfoProto& info) {
  while (m.next()) {
    switch (m.field()) {
      case 1: info.type_code = m.integer(); break;
      case 2: info.dims = read_dims(m.message()); break;
      default: m.skip();
    }
  }
}

void read_type(Message m, ValueInfoProto& info) {
  while (m.next()) {
    switch (m.field()) {
      case 1: read_tensor_type(m.message(), info); continue;
      case 4: info.other_kind = "a sequence"; break;
      case 5: info.other_kind = "a map"; break;
      case 7: info.other_kind = "an opaque value"; break;
      case 8: info.other_kind = "a sparse tensor"; break;
      case 9: info.other_kind = "an optional"; break;
      default: break;
    }
    m.skip();
  }
}

ValueInfoProto read_value_info(Message m) {
  ValueInfoProto info;
  while (m.next()) {
    switch (m.field()) {
      case 1: info.name = m.bytes(); break;
      case 2: read_type(m.message(), info); break;
      default: m.skip();
    }
  }
  return info;
}

using Entries = std::map<std::string_view, std::string_view>;

void read_entry(Message m, Entries& entries) {
  std::string_view key;
  std::string_view value;
  while (m.next()) {
    switch (m.field()) {
      case 1: key = m.bytes(); break;
      case 2: value = m.bytes(); break;
      default: m.skip();
    }
  }
  entries[key] = value;
}

std::size_t byte_count(std::string_view text) {
  std::size_t count = 0;
  const auto [end, failure] = std::from_chars(text.begin(), text.end(), count);
  if (failure != std::errc{} || end != text.end()) throw invalid("'{}' is not a number of bytes", text);
  return count;
}

/// Reads the messages that may hold tensors, and so need the files.
class Decoder {
 public:
  Decoder(const Bytes& bytes, const ExternalReader& external) : bytes_(bytes), external_(external) {}

  ModelProto model() const {
    ModelProto model;
    for (Message m(bytes_.view); m.next();) {
      switch (m.field()) {
        case 7: model.graph = graph(m.message(), 0); break;
        case 8: read_opset(m.message(), model.opset); break;
        case 25: model.functions.push_back(function(m.message())); break;
        default: m.skip();
      }
    }
    return model;
  }

  std::vector<FunctionProto> functions() const {
    // A function begins with its name, a model with its version.
    return bytes_.view.starts_with('\n') ? std::vector{function(Message(bytes_.view))} : model().functions;
  }

 private:
  Bytes external_part(const Entries& place, std::size_t needed) const {
    require(place.contains("location"), "it is marked as external, but has no location");
    const std::string location(place.at("location"));
    const Bytes file = external_(location);
    const std::size_t offset = place.contains("offset") ? byte_count(place.at("offset")) : 0;
    const std::size_t length = place.contains("length") ? byte_count(place.at("length")) : needed;
    if (offset > file.view.size() || length > file.view.size() - offset) {
      throw Error(ErrorKind::bad_file,
                  fmt::format("it takes {} bytes from offset {} of '{}', which has only {}", length, offset, location,
                              file.view.size()),
                  "the weights file is cut short, or belongs to another model; copy it again");
    }
    return {file.view.substr(offset, length), file.owner};
  }

  TensorProto tensor(Message m) const {
    TensorProto tensor;
    std::vector<int64_t> integers;
    std::vector<float> floats;
    std::vector<double> doubles;
    Entries place;
    bool external = false;
    while (m.next()) {
      switch (m.field()) {
        case 1: m.append(tensor.shape); break;
        case 2: tensor.type_code = m.integer(); break;
        case 4: m.append(floats); break;
        case 5:
        case 7:
        case 11: m.append(integers); break;
        case 8: tensor.name = m.bytes(); break;
        case 9: tensor.data = {m.bytes(), bytes_.owner}; break;
        case 10: m.append(doubles); break;
        case 13: read_entry(m.message(), place); break;
        case 14: external = m.integer() == 1; break;
        default: m.skip();
      }
    }
    const NarrowType* narrow = narrow_type(tensor.type_code);
    const std::optional<DType> dtype = narrow != nullptr ? DType::u8 : find_dtype(tensor.type_code);
    if (!dtype) return tensor;  // Refused on use, so that unsupported operators are reported first.
    try {
      require(std::ranges::all_of(tensor.shape, [](int64_t size) { return size >= 0; }), "it has a negative size");
      const int64_t bits = narrow != nullptr ? narrow->bits : 8 * static_cast<int64_t>(size_of(*dtype));
      const std::size_t needed = ceil_div(element_count(tensor.shape) * bits, 8);
      if (!integers.empty()) tensor.data = pack(integers, size_of(*dtype));
      if (!floats.empty()) tensor.data = pack(floats);
      if (!doubles.empty()) tensor.data = pack(doubles);
      if (external) tensor.data = external_part(place, needed);
      if (tensor.data.view.size() != needed) {
        throw invalid("{} {} takes {} bytes, but the model holds {}",
                      narrow != nullptr ? name_of_code(narrow->code) : name_of(*dtype), to_string(tensor.shape), needed,
                      tensor.data.view.size());
      }
    } catch (const Error& error) {
      throw error.within(fmt::format("tensor '{}'", tensor.name));
    }
    return tensor;
  }

  void read_attribute(Message m, int depth, Attributes& attributes) const {
    enum Kind : std::uint8_t { real = 1, integer = 2, text = 3, reals = 6, integers = 7, texts = 8 };
    AttributeProto attribute;
    std::string name;
    int64_t kind = 0;
    std::vector<float> floats;
    std::vector<int64_t> ints;
    std::vector<std::string> strings;
    while (m.next()) {
      switch (m.field()) {
        case 1: name = m.bytes(); break;
        case 2: attribute.value = m.real(); break;
        case 3: attribute.value = m.integer(); break;
        case 4: attribute.value = std::string(m.bytes()); break;
        case 5: attribute.value = tensor(m.message()); break;
        case 6: attribute.value = std::make_shared<const GraphProto>(graph(m.message(), depth + 1)); break;
        case 7: m.append(floats); break;
        case 8: m.append(ints); break;
        case 9: strings.emplace_back(m.bytes()); break;
        case 20: kind = m.integer(); break;
        case 21: attribute.reference = m.bytes(); break;
        default: m.skip();
      }
    }
    // Writers that use proto3 leave out a zero.
    if (kind == real && !std::holds_alternative<float>(attribute.value)) attribute.value = 0.0F;
    if (kind == integer && !std::holds_alternative<int64_t>(attribute.value)) attribute.value = int64_t{0};
    if (kind == text && !std::holds_alternative<std::string>(attribute.value)) attribute.value = std::string();
    if (kind == reals || !floats.empty()) attribute.value = std::move(floats);
    if (kind == integers || !ints.empty()) attribute.value = std::move(ints);
    if (kind == texts || !strings.empty()) attribute.value = std::move(strings);
    attributes[name] = std::make_shared<const AttributeProto>(std::move(attribute));
  }

  NodeProto node(Message m, int depth) const {
    NodeProto node;
    while (m.next()) {
      switch (m.field()) {
        case 1: node.inputs.emplace_back(m.bytes()); break;
        case 2: node.outputs.emplace_back(m.bytes()); break;
        case 3: node.name = m.bytes(); break;
        case 4: node.type = m.bytes(); break;
        case 5: read_attribute(m.message(), depth, node.attributes); break;
        case 7: node.domain = domain_named(m.bytes()); break;
        case 8: node.overload = m.bytes(); break;
        default: m.skip();
      }
    }
    return node;
  }

  GraphProto graph(Message m, int depth) const {
    if (depth > max_depth) throw unsupported("subgraphs are nested deeper than the limit of {}", max_depth);
    GraphProto graph;
    while (m.next()) {
      switch (m.field()) {
        case 1: graph.nodes.push_back(node(m.message(), depth)); break;
        case 5: graph.initializers.push_back(tensor(m.message())); break;
        case 11: graph.inputs.push_back(read_value_info(m.message())); break;
        case 12: graph.outputs.push_back(read_value_info(m.message())); break;
        case 15: throw Error(ErrorKind::unsupported, "sparse initializers are not supported", "store them dense");
        default: m.skip();
      }
      if (std::ssize(graph.nodes) > max_nodes) throw unsupported("the model passes the limit of {} nodes", max_nodes);
    }
    return graph;
  }

  FunctionProto function(Message m) const {
    FunctionProto function;
    while (m.next()) {
      switch (m.field()) {
        case 1: function.name = m.bytes(); break;
        case 4: function.inputs.emplace_back(m.bytes()); break;
        case 5: function.outputs.emplace_back(m.bytes()); break;
        case 7: function.nodes.push_back(node(m.message(), 0)); break;
        case 9: read_opset(m.message(), function.opset); break;
        case 10: function.domain = domain_named(m.bytes()); break;
        case 11: read_attribute(m.message(), 0, function.defaults); break;
        case 13: function.overload = m.bytes(); break;
        default: m.skip();
      }
    }
    return function;
  }

  const Bytes& bytes_;
  const ExternalReader& external_;
};

}  // namespace

DType dtype_from_code(int64_t code) {
  if (const std::optional<DType> dtype = find_dtype(code)) return *dtype;
  if (code <= 0 || code >= std::ssize(element_types)) throw invalid("{} is not the number of an element type", code);
  throw Error(ErrorKind::unsupported, fmt::format("the element type {} is not supported", element_types.at(code).name),
              "use booleans, integers or floats, or set outputs to tensors that do not need it");
}

DType holding_dtype(int64_t code) {
  const NarrowType* narrow = narrow_type(code);
  return narrow != nullptr ? narrow->held_as : dtype_from_code(code);
}

std::string_view name_of_code(int64_t code) { return element_types.at(code).name; }

Tensor TensorProto::load() const {
  if (const NarrowType* narrow = narrow_type(type_code)) {
    return decoded(*narrow, std::as_bytes(std::span(data.view)), shape);
  }
  const DType dtype = dtype_from_code(type_code);
  const TensorView view(dtype, shape, std::as_bytes(std::span(data.view)));
  if (dtype == DType::boolean) {  // A C++ bool must be 0 or 1.
    Tensor truths(dtype, shape);
    std::ranges::transform(data.view, truths.mutable_values<bool>().begin(), [](char byte) { return byte != 0; });
    return truths;
  }
  const bool aligned = std::bit_cast<std::uintptr_t>(data.view.data()) % size_of(dtype) == 0;
  return aligned && !data.view.empty() ? Tensor(view, data.owner) : Tensor::copy_of(view);
}

std::optional<ModelProto> decode_model(const Bytes& bytes, const ExternalReader& external) {
  try {
    return Decoder(bytes, external).model();
  } catch (const protozero::exception&) {
    return std::nullopt;
  }
}

Metadata metadata_of(const Model& model) {
  try {
    Entries entries;
    for (Message m(model.files().model.view); m.next();) m.field() == 14 ? read_entry(m.message(), entries) : m.skip();
    return {entries.begin(), entries.end()};
  } catch (const protozero::exception&) {
    throw invalid("the model's metadata is damaged");
  }
}

std::vector<FunctionProto> decode_functions(const Bytes& bytes) {
  const ExternalReader none = [](const std::string& location) -> Bytes {
    throw unsupported("a file of functions must hold its own weights, but names '{}'", location);
  };
  std::vector<FunctionProto> functions;
  try {
    functions = Decoder(bytes, none).functions();
  } catch (const protozero::exception&) {
    functions.clear();
  }
  if (!functions.empty()) return functions;
  throw Error(ErrorKind::bad_file, "this is neither an ONNX function nor a model that has functions",
              "write the bytes that a FunctionProto's SerializeToString gives");
}

}  // namespace anybatch::onnx
