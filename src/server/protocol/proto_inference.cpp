#include "server/protocol/proto_inference.hpp"

#include <bit>
#include <cstring>
#include <functional>
#include <protozero/pbf_reader.hpp>
#include <protozero/pbf_writer.hpp>

namespace anybatch::server {
namespace {

using protozero::pbf_wire_type;
using std::uint64_t;

// The protocol's field numbers.
namespace infer {
constexpr int model = 1, version = 2, id = 3, parameters = 4, inputs = 5, outputs = 6, raw_inputs = 7;
constexpr int reply_outputs = 5, reply_bytes = 6;
}  // namespace infer
namespace tensor {
constexpr int name = 1, datatype = 2, shape = 3, parameters = 4, contents = 5;
}
namespace wanted {
constexpr int name = 1, parameters = 2;
}
namespace entry {
constexpr int key = 1, value = 2;
}
namespace parameter {
constexpr int signed_number = 2, unsigned_number = 5;
}
namespace streamed {
constexpr int error = 1, reply = 2;
}

/// Of InferTensorContents; 0 if the type can only travel as raw bytes.
int contents_field(Datatype type) {
  if (!type) return 8;
  switch (*type) {
    case DType::boolean: return 1;
    case DType::i64: return 3;
    case DType::u64: return 5;
    case DType::f32: return 6;
    case DType::f64: return 7;
    default: return is_half(*type) ? 0 : is_unsigned(*type) ? 4 : 2;
  }
}

Refusal damaged() { return {status::malformed, "the message is not a request of the Open Inference Protocol"}; }

template <class Visit>
void for_each_field(std::string_view message, int field, const Visit& visit) {
  try {
    for (protozero::pbf_reader reader(message.data(), message.size()); reader.next(field);) visit(reader);
  } catch (const protozero::exception&) {
    throw damaged();
  }
}

std::string_view take_view(protozero::pbf_reader& reader) {
  if (reader.wire_type() != pbf_wire_type::length_delimited) throw damaged();
  const protozero::data_view view = reader.get_view();
  return {view.data(), view.size()};
}

std::vector<std::string_view> views_of(std::string_view message, int field) {
  std::vector<std::string_view> views;
  for_each_field(message, field, [&](protozero::pbf_reader& reader) {
    views.push_back(take_view(reader));
    check_tensor_count(views.size());
  });
  return views;
}

std::string_view view_of(std::string_view message, int field) {
  const std::vector<std::string_view> views = views_of(message, field);
  return views.empty() ? std::string_view() : views.back();
}

/// Visits the bits of each number in a repeated field, whether or not it is packed.
template <class Visit>
void for_each_number(std::string_view message, int field, pbf_wire_type wire, const Visit& visit) {
  for_each_field(message, field, [&](protozero::pbf_reader& reader) {
    if (reader.wire_type() == wire) {
      visit(wire == pbf_wire_type::varint    ? reader.get_uint64()
            : wire == pbf_wire_type::fixed32 ? reader.get_fixed32()
                                             : reader.get_fixed64());
      return;
    }
    const std::string_view packed = take_view(reader);
    const std::ptrdiff_t width = wire == pbf_wire_type::fixed32 ? 4 : 8;
    for (const char *at = packed.data(), *end = at + packed.size(); at != end;) {
      uint64_t bits = 0;
      if (wire == pbf_wire_type::varint) {
        bits = protozero::decode_varint(&at, end);
      } else {
        if (end - at < width) throw damaged();
        std::memcpy(&bits, std::exchange(at, at + width), width);
      }
      visit(bits);
    }
  });
}

std::optional<std::string_view> find_parameter(std::string_view message, int field, std::string_view key) {
  for (const std::string_view pair : views_of(message, field)) {
    if (view_of(pair, entry::key) == key) return view_of(pair, entry::value);
  }
  return std::nullopt;
}

/// 0 if it is absent.
int64_t count_parameter(std::string_view message, int field, std::string_view key) {
  const std::optional<std::string_view> value = find_parameter(message, field, key);
  int64_t count = value ? -1 : 0;
  for (const int kind : {parameter::signed_number, parameter::unsigned_number}) {
    for_each_number(value.value_or(""), kind, pbf_wire_type::varint, [&](uint64_t bits) { count = bits; });
  }
  if (count < 0) throw Refusal(status::malformed, fmt::format("'{}' must be a whole number of 0 or more", key));
  return count;
}

void refuse_shared_memory(std::string_view message, int field) {
  if (find_parameter(message, field, "shared_memory_region")) throw no_shared_memory();
}

template <class T>
T element_from(const NamedTensor& input, uint64_t bits) {
  if constexpr (std::is_same_v<T, float>) {
    return std::bit_cast<float>(static_cast<std::uint32_t>(bits));
  } else if constexpr (std::is_same_v<T, double>) {
    return std::bit_cast<double>(bits);
  } else {
    return std::is_signed_v<T> ? element_of<T>(input, static_cast<int64_t>(bits)) : element_of<T>(input, bits);
  }
}

void fill_from_contents(NamedTensor& input, std::string_view contents, Lease& lease) {
  const int field = contents_field(input.type);
  if (field == 0) throw malformed(input, "16-bit floats have no field in 'contents'", "use raw_input_contents");
  if (!input.type) {
    const std::vector<std::string_view> strings = views_of(contents, field);
    allocate(input, std::ssize(strings), lease);
    lease.take(std::ssize(contents));
    input.strings.assign(strings.begin(), strings.end());
    return;
  }
  const pbf_wire_type wire = input.type == DType::f32   ? pbf_wire_type::fixed32
                             : input.type == DType::f64 ? pbf_wire_type::fixed64
                                                        : pbf_wire_type::varint;
  int64_t count = 0;
  for_each_number(contents, field, wire, [&](uint64_t) { ++count; });
  allocate(input, count, lease);
  visit_dtype(*input.type, [&]<class T>(std::type_identity<T>) {
    auto next = input.values.mutable_values<T>().begin();
    const std::function<void(uint64_t)> store = [&](uint64_t bits) { *next++ = element_from<T>(input, bits); };
    for_each_number(contents, field, wire, store);
  });
}

NamedTensor read_input(std::string_view message, std::optional<std::string_view> raw, Lease& lease) {
  refuse_shared_memory(message, tensor::parameters);
  Shape shape;
  for_each_number(message, tensor::shape, pbf_wire_type::varint, [&](uint64_t size) {
    if (std::ssize(shape) <= limits::axes) shape.push_back(static_cast<int64_t>(size));
  });
  NamedTensor input =
      declare_input(std::string(view_of(message, tensor::name)), view_of(message, tensor::datatype), std::move(shape));
  const std::string_view contents = view_of(message, tensor::contents);
  if (raw && !contents.empty()) throw malformed(input, "it has both 'contents' and raw_input_contents");
  raw ? fill_from_bytes(input, *raw, lease) : fill_from_contents(input, contents, lease);
  return input;
}

}  // namespace

InferReply read_address(std::string_view message) {
  const auto text = [&](int field) { return std::string(view_of(message, field)); };
  return {text(infer::model), text(infer::version), text(infer::id)};
}

InferRequest read_proto_request(std::string_view message, Lease& lease) {
  InferReply address = read_address(message);
  InferRequest request{std::move(address.model), std::move(address.version), std::move(address.id)};
  request.timeout = std::chrono::microseconds(count_parameter(message, infer::parameters, "timeout"));
  const std::vector<std::string_view> inputs = views_of(message, infer::inputs);
  const std::vector<std::string_view> raw = views_of(message, infer::raw_inputs);
  if (!raw.empty() && raw.size() != inputs.size()) {
    throw Refusal(status::malformed,
                  fmt::format("there are {} inputs, but {} raw_input_contents", inputs.size(), raw.size()));
  }
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    request.inputs.push_back(read_input(inputs[i], raw.empty() ? std::nullopt : std::optional(raw[i]), lease));
  }
  for (const std::string_view output : views_of(message, infer::outputs)) {
    refuse_shared_memory(output, wanted::parameters);
    request.outputs.push_back(
        {std::string(view_of(output, wanted::name)), count_parameter(output, wanted::parameters, "classification")});
  }
  return request;
}

std::string write_proto_reply(const InferReply& reply) {
  std::string message;
  protozero::pbf_writer writer(message);
  writer.add_string(infer::model, reply.model);
  writer.add_string(infer::version, reply.version);
  writer.add_string(infer::id, reply.id);
  for (const NamedTensor& output : reply.outputs) {
    protozero::pbf_writer nested(writer, infer::reply_outputs);
    nested.add_string(tensor::name, output.name);
    nested.add_string(tensor::datatype, std::string(datatype_name(output.type)));
    nested.add_packed_int64(tensor::shape, output.shape.begin(), output.shape.end());
  }
  for (const NamedTensor& output : reply.outputs) {
    std::string bytes;
    append_bytes(bytes, output);
    writer.add_bytes(infer::reply_bytes, bytes);
  }
  return message;
}

std::string write_stream_reply(const InferReply& reply, std::string_view error) {
  std::string message;
  protozero::pbf_writer writer(message);
  if (!error.empty()) writer.add_string(streamed::error, error.data(), error.size());
  writer.add_message(streamed::reply, write_proto_reply(reply));
  return message;
}

}  // namespace anybatch::server
