#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <cstdint>
#include <memory>

namespace anybatch {

constexpr std::int64_t huge_page = 2 << 20;

/// Fresh memory costs a fault for each page, which can take longer than filling it.
inline void prefer_huge_pages(void* start, std::size_t bytes) {
  if (std::align(huge_page, huge_page, start, bytes) != nullptr)
    madvise(start, bytes / huge_page * huge_page, MADV_HUGEPAGE);
}

}  // namespace anybatch
