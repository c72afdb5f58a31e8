#pragma once

#include <map>
#include <string>
#include <string_view>

#include "anybatch/options.hpp"

// TensorRT's calibration cache: a header line, then "name: bits of the scale in hex" for each tensor.
namespace anybatch::quant {

/// By tensor name: the largest magnitude over 127.
using Scales = std::map<std::string, float>;

/// Whether a file that starts with these bytes is a cache.
bool starts_like_cache(std::string_view start);
/// Throws an error that names the line if one cannot be read.
Scales parse_cache(std::string_view text);
std::string print_cache(const Scales& scales, CalibMethod method);

}  // namespace anybatch::quant
