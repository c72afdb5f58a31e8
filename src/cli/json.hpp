#pragma once

#include <nlohmann/json.hpp>
#include <string>

namespace anybatch::cli {

using Json = nlohmann::ordered_json;

/// On one line, unless it has an `indent`. Bytes that are not UTF-8 become U+FFFD, and a NaN or an infinity null.
inline std::string json_text(const Json& json, int indent = -1) {
  return json.dump(indent, ' ', false, Json::error_handler_t::replace);
}

}  // namespace anybatch::cli
