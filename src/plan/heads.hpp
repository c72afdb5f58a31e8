#pragma once

#include <cstdint>

namespace anybatch {

/// The most elements in a row of a kernel::Attention's queries, keys or values. A thread's share of a wider row of
/// results would not fit in its registers.
constexpr std::int64_t widest_head = 256;

}  // namespace anybatch
