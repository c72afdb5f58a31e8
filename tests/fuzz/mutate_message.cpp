#include "mutate_message.hpp"

#include <array>
#include <cstdint>
#include <cstring>
#include <map>
#include <protozero/pbf_reader.hpp>
#include <protozero/pbf_writer.hpp>
#include <random>
#include <vector>

extern "C" std::size_t LLVMFuzzerMutate(char* data, std::size_t size, std::size_t room);

namespace anybatch::fuzz {
namespace {

using Wire = protozero::pbf_wire_type;

struct Field {
  unsigned tag = 0;
  Wire wire = Wire::varint;
  std::int64_t number = 0;
  std::string bytes;
  std::vector<Field> fields;  ///< In place of `bytes`, where those read as a message.
};

/// Empty if the bytes are no message.
std::vector<Field> parse(std::string_view bytes, int depth) try {
  std::vector<Field> fields;
  for (protozero::pbf_reader reader(bytes.data(), bytes.size()); depth < 24 && reader.next();) {
    Field field{reader.tag(), reader.wire_type()};
    if (field.wire == Wire::fixed64) return {};  // ONNX hardly has these, so it is likely text.
    if (field.wire == Wire::varint) field.number = reader.get_int64();
    if (field.wire == Wire::fixed32) field.number = reader.get_fixed32();
    if (field.wire == Wire::length_delimited) field.bytes = reader.get_bytes();
    field.fields = parse(field.bytes, depth + 1);
    fields.push_back(std::move(field));
  }
  return fields;
} catch (const protozero::exception&) {
  return {};
}

std::string print(const std::vector<Field>& fields) {
  std::string bytes;
  protozero::pbf_writer writer(bytes);
  for (const auto& [tag, wire, number, text, inner] : fields) {
    if (wire == Wire::varint) writer.add_int64(tag, number);
    if (wire == Wire::fixed32) writer.add_fixed32(tag, number);
    if (wire == Wire::length_delimited) writer.add_bytes(tag, inner.empty() ? text : print(inner));
  }
  return bytes;
}

struct Place {
  std::vector<Field>* message;
  std::size_t index;
  std::uint64_t kind;  ///< Of the tags that lead here.
};

void list_places(std::vector<Field>& message, std::uint64_t kind, std::vector<Place>& places) {
  for (std::size_t i = 0; i < message.size(); ++i) {
    places.push_back({&message, i, kind * 31 + message[i].tag});
    list_places(message[i].fields, places.back().kind, places);
  }
}

std::int64_t awkward_number(std::minstd_rand& random) {
  constexpr auto edges = std::to_array<std::int64_t>({0, -1, 255, 65536, INT32_MAX, INT32_MIN, 1LL << 32, 1LL << 39,
                                                      1LL << 62, INT64_MAX, INT64_MIN, 0x7f800000, 0x7fc00000});
  return random() % 3 == 0 ? edges.at(random() % edges.size()) : static_cast<std::int64_t>(random() % 24) - 5;
}

void mutate_bytes(std::string& bytes, std::minstd_rand& random) {
  if (bytes.size() % 4 == 0 && !bytes.empty() && random() % 4 != 0) {  // Perhaps the numbers of a tensor.
    const std::size_t width = bytes.size() % 8 == 0 && random() % 4 != 0 ? 8 : 4;
    const std::int64_t number = awkward_number(random);
    std::memcpy(&bytes[random() % (bytes.size() / width) * width], &number, width);
    return;
  }
  const std::size_t size = bytes.size();
  bytes.resize(size + 8);
  bytes.resize(LLVMFuzzerMutate(bytes.data(), size, bytes.size()));
}

}  // namespace

std::string mutate_message(std::string_view message, unsigned seed) {
  static std::map<std::uint64_t, std::vector<Field>> earlier;
  std::minstd_rand random(seed);
  std::vector<Field> root = parse(message, 0);
  std::vector<Place> places;
  list_places(root, 0, places);
  if (places.empty() || random() % 50 == 0) {
    std::string bytes(message);
    mutate_bytes(bytes, random);
    return bytes;
  }
  const auto [fields, index, kind] = places[random() % places.size()];
  const auto at = fields->begin() + static_cast<std::ptrdiff_t>(index);
  std::vector<Field>& alike = earlier[kind];
  if (alike.size() < 500) alike.emplace_back();
  alike[random() % alike.size()] = alike.back() = *at;
  const Field& other = alike[random() % alike.size()];
  const unsigned change = random() % 10;
  if (change == 0) {
    fields->erase(at);
  } else if (change == 1) {
    fields->insert(at, other);
  } else if (change < 4 || !at->fields.empty()) {
    *at = other;
  } else if (at->wire == Wire::length_delimited) {
    mutate_bytes(at->bytes, random);
  } else {
    at->number = awkward_number(random);
  }
  return print(root);
}

}  // namespace anybatch::fuzz
