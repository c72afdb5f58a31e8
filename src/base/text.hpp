#pragma once

#include <functional>
#include <string>

namespace anybatch {

/// Such as "'boxes', 'scores'", for a message. A long list is cut short.
template <class Range, class Name = std::identity>
std::string quoted_list(const Range& items, Name name = {}) {
  constexpr int most = 12;
  std::string text;
  int count = 0;
  for (const auto& item : items) {
    if (count == most) return text + ", ...";
    text += (count++ == 0 ? "'" : ", '") + std::string(std::invoke(name, item)) + "'";
  }
  return text;
}

}  // namespace anybatch
