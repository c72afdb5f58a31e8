#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "data/open_file.hpp"

// Reading zip archives. The minizip of Debian 12 misreads the sizes of entries that pass 2 GiB, as arrays do.
namespace anybatch {

struct ZipEntry {
  std::string name;
  bool compressed = false;
  std::uint32_t crc = 0;
  std::int64_t offset = 0;  ///< Of its data in the archive.
  std::int64_t stored_size = 0;
  std::int64_t size = 0;
};

std::vector<ZipEntry> zip_entries(const OpenFile& archive);

/// Reads the entry through and checks its CRC. Appends its content to `copy`, if that is given.
void check_zip_entry(const OpenFile& archive, const ZipEntry& entry, const OpenFile* copy);

}  // namespace anybatch
