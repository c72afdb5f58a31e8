#include "server/protocol/json_inference.hpp"

#include <algorithm>
#include <charconv>
#include <nlohmann/json.hpp>

namespace anybatch::server {
namespace {

using Json = nlohmann::json;
using Kind = Json::value_t;

/// Triton's clients write these bare, although JSON has no such numbers.
constexpr auto special_numbers = std::to_array<std::pair<std::string_view, double>>(
    {{"NaN", NAN}, {"Infinity", HUGE_VAL}, {"-Infinity", -HUGE_VAL}});

/// Puts those numbers in quotes, and applies the limits that must hold before the library builds its tree.
std::string screened(std::string_view text, Lease& lease) {
  constexpr int64_t bytes_per_number = 48;
  constexpr int64_t bytes_per_other_value = 96;
  std::string quoted;
  std::size_t copied = 0;
  int64_t depth = 0;
  int64_t bytes = 2 * std::ssize(text);
  for (std::size_t at = 0; at < text.size(); ++at) {
    const char c = text[at];
    bytes += c == ',' ? bytes_per_number : c == '"' || c == '[' || c == '{' ? bytes_per_other_value : 0;
    depth += c == '[' || c == '{' ? 1 : c == ']' || c == '}' ? -1 : 0;
    if (depth > limits::json_depth) {
      throw Refusal(status::malformed, fmt::format("the JSON is nested over {} deep", limits::json_depth));
    }
    if (c == '"') {
      for (++at; at < text.size() && text[at] != '"';) at += text[at] == '\\' ? 2 : 1;
    } else if (c == 'N' || c == 'I' || c == '-') {
      for (const auto& [word, value] : special_numbers) {
        if (!text.substr(at).starts_with(word)) continue;
        quoted.append(text.substr(copied, at - copied)).append(1, '"').append(word).append(1, '"');
        bytes += bytes_per_other_value;
        copied = at + word.size();
        at = copied - 1;
      }
    }
  }
  lease.take(bytes);
  return quoted.append(text.substr(copied));
}

Json parse(std::string_view text, Lease& lease) {
  try {
    return Json::parse(screened(text, lease));
  } catch (const Json::exception& error) {
    const std::string_view cause = error.what();
    throw Refusal(status::malformed, fmt::format("the body is not JSON: {}", cause.substr(cause.find(' ') + 1)),
                  "if binary tensors follow it, give its length as Inference-Header-Content-Length");
  }
}

/// Null if `object` lacks it, or has null for it.
const Json* find(const Json* object, const char* key, Kind kind) {
  if (object == nullptr) return nullptr;
  if (!object->is_object()) throw Refusal(status::malformed, fmt::format("expected an object with '{}'", key));
  const auto found = object->find(key);
  if (found == object->end() || found->is_null()) return nullptr;
  if (found->type() == kind) return &*found;
  const std::string_view wanted = kind == Kind::number_unsigned ? "whole number of 0 or more" : Json(kind).type_name();
  throw Refusal(status::malformed, fmt::format("'{}' must be a JSON {}", key, wanted));
}

const Json& require(const Json& object, const char* key, Kind kind) {
  if (const Json* found = find(&object, key, kind)) return *found;
  throw Refusal(status::malformed, fmt::format("'{}' is missing", key),
                R"(send {"inputs": [{"name": ..., "datatype": ..., "shape": [...], "data": [...]}]})");
}

int64_t saturated(const Json& number) {
  return number.is_number_unsigned()
             ? static_cast<int64_t>(std::min<std::uint64_t>(number.get<std::uint64_t>(), INT64_MAX))
             : number.get<int64_t>();
}

const Json* tensor_parameters(const Json& tensor) {
  const Json* parameters = find(&tensor, "parameters", Kind::object);
  if (parameters != nullptr && parameters->contains("shared_memory_region")) throw no_shared_memory();
  return parameters;
}

template <class Visit>
void for_each_leaf(const Json& data, const Visit& visit) {
  for (const Json& entry : data.get_ref<const Json::array_t&>()) {
    entry.is_array() ? for_each_leaf(entry, visit) : visit(entry);
  }
}

template <class T>
T element_from(const NamedTensor& input, const Json& value) {
  if (value.is_number_float()) return element_of<T>(input, value.get<double>());
  if (value.is_number_unsigned()) return element_of<T>(input, value.get<std::uint64_t>());
  if (value.is_number_integer()) return element_of<T>(input, value.get<int64_t>());
  if (value.is_boolean() && input.type == DType::boolean) return element_of<T>(input, int64_t{value.get<bool>()});
  for (const auto& [word, number] : special_numbers) {
    if (value.is_string() && value.get_ref<const std::string&>() == word) return element_of<T>(input, number);
  }
  throw malformed(input, fmt::format("a JSON {} is no value of {}", value.type_name(), datatype_name(input.type)));
}

void fill_from_json(NamedTensor& input, const Json& data, Lease& lease) {
  if (!input.type) throw malformed(input, "JSON cannot carry the bytes of an image", "send BYTES as binary data");
  int64_t count = 0;
  for_each_leaf(data, [&](const Json&) { ++count; });
  allocate(input, count, lease);
  visit_dtype(*input.type, [&]<class T>(std::type_identity<T>) {
    auto next = input.values.mutable_values<T>().begin();
    for_each_leaf(data, [&](const Json& value) { *next++ = element_from<T>(input, value); });
  });
}

/// Takes the input's bytes, if it has any, off the front of `binary`.
NamedTensor read_input(const Json& given, std::string_view& binary, Lease& lease) {
  Shape shape;
  for (const Json& size : require(given, "shape", Kind::array)) {
    if (!size.is_number_integer()) throw Refusal(status::malformed, "'shape' must be a list of whole numbers");
    shape.push_back(saturated(size));
  }
  NamedTensor input = declare_input(require(given, "name", Kind::string),
                                    require(given, "datatype", Kind::string).get<std::string>(), std::move(shape));
  const Json* size = find(tensor_parameters(given), "binary_data_size", Kind::number_unsigned);
  if (size == nullptr) {
    fill_from_json(input, require(given, "data", Kind::array), lease);
    return input;
  }
  if (find(&given, "data", Kind::array) != nullptr) throw malformed(input, "it has both 'data' and binary data");
  const int64_t bytes = saturated(*size);
  if (bytes > std::ssize(binary)) {
    throw malformed(input, fmt::format("'binary_data_size' is {}, but {} bytes are left", bytes, binary.size()));
  }
  fill_from_bytes(input, binary.substr(0, bytes), lease);
  binary.remove_prefix(bytes);
  return input;
}

WantedOutput read_output(const Json& given, bool is_binary) {
  WantedOutput output{require(given, "name", Kind::string), 0, is_binary};
  const Json* parameters = tensor_parameters(given);
  if (const Json* classes = find(parameters, "classification", Kind::number_unsigned)) {
    output.classes = saturated(*classes);
  }
  if (const Json* binary = find(parameters, "binary_data", Kind::boolean)) output.is_binary = *binary;
  return output;
}

std::size_t json_length(std::string_view body, std::string_view header) {
  if (header.empty()) return body.size();
  std::size_t length = 0;
  const auto [stop, failure] = std::from_chars(header.begin(), header.end(), length);
  if (failure == std::errc() && stop == header.end() && length <= body.size()) return length;
  throw Refusal(status::malformed,
                fmt::format("Inference-Header-Content-Length is '{}', but the body has {} bytes", header, body.size()));
}

std::string text_of(const Json& json) { return json.dump(-1, ' ', false, Json::error_handler_t::replace); }

/// In the fewest digits that give the same bits back. The library would widen a float, and turn NaN into null.
template <class T>
void append_element(std::string& text, T value) {
  if constexpr (is_half(dtype_of<T>())) {
    append_element(text, to_float(value));
  } else if constexpr (std::is_same_v<T, bool>) {
    text += value ? "true" : "false";
  } else if (!std::isfinite(value)) {
    text += std::isnan(value) ? "NaN" : value > 0 ? "Infinity" : "-Infinity";
  } else if (value == 0 && std::signbit(value)) {
    text += "-0.0";
  } else {
    std::array<char, 32> digits{};
    text.append(digits.data(), std::to_chars(digits.begin(), digits.end(), value).ptr);
  }
}

std::string data_of(const NamedTensor& tensor) {
  if (!tensor.type) return text_of(tensor.strings);
  std::string text = "[";
  visit_dtype(*tensor.type, [&]<class T>(std::type_identity<T>) {
    for (const T value : tensor.values.values<T>()) append_element(text.append(text.size() > 1 ? "," : ""), value);
  });
  return text += ']';
}

/// An object that has members, with one more whose value is text already.
std::string with_member(const Json& object, std::string_view key, std::string_view value) {
  std::string text = text_of(object);
  text.pop_back();
  return text.append(",\"").append(key).append("\":").append(value).append("}");
}

}  // namespace

InferRequest read_json_request(std::string_view body, std::string_view json_bytes, Lease& lease) {
  const std::size_t length = json_length(body, json_bytes);
  const Json json = parse(body.substr(0, length), lease);
  std::string_view binary = body.substr(length);
  InferRequest request;
  if (const Json* id = find(&json, "id", Kind::string)) request.id = *id;
  const Json* parameters = find(&json, "parameters", Kind::object);
  if (const Json* is_binary = find(parameters, "binary_data_output", Kind::boolean)) request.is_binary = *is_binary;
  if (const Json* timeout = find(parameters, "timeout", Kind::number_unsigned)) {
    request.timeout = std::chrono::microseconds(saturated(*timeout));
  }
  const Json& inputs = require(json, "inputs", Kind::array);
  check_tensor_count(inputs.size());
  for (const Json& input : inputs) request.inputs.push_back(read_input(input, binary, lease));
  if (!binary.empty()) {
    throw Refusal(status::malformed, fmt::format("{} bytes at the end of the body belong to no input", binary.size()));
  }
  if (const Json* outputs = find(&json, "outputs", Kind::array)) {
    check_tensor_count(outputs->size());
    for (const Json& output : *outputs) request.outputs.push_back(read_output(output, request.is_binary));
  }
  return request;
}

JsonReply write_json_reply(const InferReply& reply, const InferRequest& request) {
  std::string outputs = "[";
  std::string binary;
  bool has_binary = false;
  for (const NamedTensor& tensor : reply.outputs) {
    Json output = {{"name", tensor.name}, {"datatype", datatype_name(tensor.type)}, {"shape", tensor.shape}};
    if (outputs.size() > 1) outputs += ',';
    const auto wanted = std::ranges::find(request.outputs, tensor.name, &WantedOutput::name);
    if (wanted == request.outputs.end() ? request.is_binary : wanted->is_binary) {
      const std::size_t start = binary.size();
      append_bytes(binary, tensor);
      output["parameters"]["binary_data_size"] = binary.size() - start;
      outputs += text_of(output);
      has_binary = true;
    } else {
      outputs += with_member(output, "data", data_of(tensor));
    }
  }
  Json head = {{"model_name", reply.model}, {"model_version", reply.version}};
  if (!reply.id.empty()) head["id"] = reply.id;
  JsonReply written{with_member(head, "outputs", outputs += ']')};
  if (has_binary) written.json_bytes = written.body.size();
  written.body += binary;
  return written;
}

std::string json_string(std::string_view text) { return text_of(text); }

std::string valid_utf8(std::string_view text) { return Json::parse(json_string(text)); }

}  // namespace anybatch::server
