#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "data/arrays/array_file.hpp"

// The header of NumPy's .npy format.
namespace anybatch {

constexpr std::string_view npy_magic = "\x93NUMPY";
constexpr int64_t max_npy_header_bytes = 1 << 16;

/// From the first bytes of a file. `offset` is the header's length and `open` is unset. Nothing for an array of text.
std::optional<StoredArray> parse_npy_header(std::string_view start);

/// NumPy's code for a type, such as "<f4".
std::string npy_type(DType dtype);
std::string npy_header(std::string_view type, const Shape& shape);

}  // namespace anybatch
