#include "data/arrays/npy.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>

#include "base/dtype.hpp"
#include "base/error.hpp"

namespace anybatch {
namespace {

constexpr std::size_t max_rank = 64;  // NumPy's own.

Error bad_header() {
  return {ErrorKind::bad_file, "the .npy header is damaged", "save the array again with numpy.save"};
}

std::string_view skip(std::string_view text, std::string_view characters) {
  return text.substr(std::min(text.find_first_not_of(characters), text.size()));
}

/// What follows `key` in the Python dictionary that is the header.
std::string_view after(std::string_view header, std::string_view key) {
  const std::size_t at = header.find(key);
  if (at == std::string_view::npos) throw bad_header();
  return skip(header.substr(at + key.size()), "'\": ");
}

Shape parse_shape(std::string_view text) {
  if (!text.starts_with('(')) throw bad_header();
  Shape shape;
  for (text = skip(text, "( "); !text.starts_with(')'); text = skip(text, "L, ")) {  // Python 2 wrote 3L.
    const auto [end, failure] = std::from_chars(text.begin(), text.end(), shape.emplace_back());
    if (failure != std::errc{} || shape.size() > max_rank) throw bad_header();
    text = {end, text.end()};
  }
  return shape;
}

DType parse_type(std::string_view type) {
  for (int i = 0; i <= static_cast<int>(DType::f64); ++i) {
    const auto dtype = static_cast<DType>(i);
    if (npy_type(dtype).substr(1) == type.substr(1)) return dtype;
  }
  throw Error(ErrorKind::bad_file,
              type.substr(1) == "O" ? "the array holds Python objects" : "the array's type is not a plain number",
              "save booleans, integers or floats, with all samples of one file in one shape");
}

}  // namespace

std::optional<StoredArray> parse_npy_header(std::string_view start) {
  if (!start.starts_with(npy_magic) || start.size() < 12) throw bad_header();
  const std::size_t text_at = start[6] == 1 ? 10 : 12;  // Later versions give the length four bytes.
  std::size_t length = 0;
  for (std::size_t at = text_at - 1; at >= 8; --at) length = length << 8 | static_cast<unsigned char>(start[at]);
  if (text_at + length > start.size()) throw bad_header();
  const std::string_view header = start.substr(text_at, length);

  std::string_view type = after(header, "descr");
  type = type.substr(0, type.find_first_of("'\""));
  if (type.size() < 2) throw bad_header();
  if (type[1] == 'U' || type[1] == 'S') return std::nullopt;
  const std::string_view order = after(header, "fortran_order");
  if (!order.starts_with("True") && !order.starts_with("False")) throw bad_header();
  return StoredArray{.dtype = parse_type(type),
                     .shape = parse_shape(after(header, "shape")),
                     .fortran_order = order.starts_with("True"),
                     .big_endian = type[0] == '>',
                     .offset = static_cast<int64_t>(text_at + length)};
}

std::string npy_type(DType dtype) {
  if (dtype == DType::bf16) return "<V2";  // As NumPy saves the bfloat16 of ml_dtypes.
  const char kind = dtype == DType::boolean ? 'b' : is_float(dtype) ? 'f' : is_unsigned(dtype) ? 'u' : 'i';
  return fmt::format("{}{}{}", size_of(dtype) == 1 ? '|' : '<', kind, size_of(dtype));
}

std::string npy_header(std::string_view type, const Shape& shape) {
  std::string text = fmt::format("{{'descr': '{}', 'fortran_order': False, 'shape': ({}{}), }}", type,
                                 fmt::join(shape, ", "), shape.size() == 1 ? "," : "");
  constexpr int64_t preamble = 10;
  text.resize(round_up(preamble + std::ssize(text) + 1, 64) - preamble, ' ');
  text.back() = '\n';
  const std::string version_and_length = {1, 0, static_cast<char>(text.size()), static_cast<char>(text.size() >> 8)};
  return std::string(npy_magic) + version_and_length + text;
}

}  // namespace anybatch
