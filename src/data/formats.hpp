#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "anybatch/tensor.hpp"

// File format detection, so that a file is neither misread as raw numbers nor overwritten by another kind.
namespace anybatch {

/// How many of a file's first bytes the functions here want as `start`.
constexpr std::int64_t telling_bytes = 4096;

/// With its dot, in lower case.
std::string extension_of(const std::filesystem::path& path);

/// Such as "a gzip archive", for a format that is not text and that its first bytes or its name tell. Else empty.
std::string_view binary_format_of(const std::filesystem::path& path, std::string_view start);

/// Whether there are no control characters, other than tabs and line ends.
bool is_printable(std::string_view start);

/// Throws an error that names the format and the remedy if the file is not raw numbers of type `dtype`.
void require_raw(const std::filesystem::path& path, DType dtype);

}  // namespace anybatch
