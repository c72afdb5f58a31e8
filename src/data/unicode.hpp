#pragma once

#include <string>
#include <string_view>

namespace anybatch {

/// UTF-8 text with the accented letters of Latin, Greek, Cyrillic and kana, and Hangul's syllables, taken apart as in
/// Unicode's NFD. That is how macOS spells file names, while people type them composed. Other bytes are kept.
std::string decomposed(std::string_view text);

}  // namespace anybatch
