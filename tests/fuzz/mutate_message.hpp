#pragma once

#include <string>
#include <string_view>

namespace anybatch::fuzz {

/// A protocol buffer with one field changed, dropped, repeated or taken from an earlier message. The lengths around it
/// are kept true: a change of raw bytes nearly always breaks one, and so never gets past the parser.
std::string mutate_message(std::string_view message, unsigned seed);

}  // namespace anybatch::fuzz
