#pragma once

#include <nlohmann/json.hpp>
#include <string>

#include "anybatch/tensor.hpp"

namespace anybatch::cli {

using Json = nlohmann::ordered_json;

/// On one line, unless it has an `indent`. Bytes that are not UTF-8 become U+FFFD, and a NaN or an infinity null.
inline std::string json_text(const Json& json, int indent = -1) {
  return json.dump(indent, ' ', false, Json::error_handler_t::replace);
}

/// A number with the fewest digits that identify the float: 0.1, where widening it would give 0.10000000149011612.
Json json_number(float value);
/// Nested lists, one level for each axis.
Json json_values(const TensorView& tensor);

}  // namespace anybatch::cli
