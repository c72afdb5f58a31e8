#include "data/unicode.hpp"

#include <utf8proc.h>

#include <cstdlib>
#include <memory>

namespace anybatch {

std::string decomposed(std::string_view text) {
  utf8proc_uint8_t* bytes = nullptr;
  const auto size = utf8proc_map(reinterpret_cast<const utf8proc_uint8_t*>(text.data()), std::ssize(text), &bytes,
                                 UTF8PROC_DECOMPOSE);
  const std::unique_ptr<utf8proc_uint8_t, decltype(&std::free)> owner(bytes, &std::free);
  if (size >= 0) return {bytes, bytes + size};
  const std::size_t slash = text.rfind('/');
  if (slash == std::string_view::npos) return std::string(text);
  return std::string(text.substr(0, slash + 1)) + decomposed(text.substr(slash + 1));
}

}  // namespace anybatch
