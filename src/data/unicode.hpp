#pragma once

#include <string>
#include <string_view>

namespace anybatch {

/// UTF-8 text with its accented letters taken apart, as in Unicode's NFD. That is how macOS spells file names, while
/// people type them composed. Text that is not UTF-8 stays as it is, but for a last part of a path that is.
std::string decomposed(std::string_view text);

}  // namespace anybatch
