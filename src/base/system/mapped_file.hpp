#pragma once

#include <sys/stat.h>

#include <cstddef>
#include <filesystem>
#include <span>
#include <string_view>

namespace anybatch {

/// A file that is read where it lies, so that the system can take its pages back.
class MappedFile {
 public:
  explicit MappedFile(const std::filesystem::path& path);
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;
  ~MappedFile();

  std::string_view bytes() const { return bytes_; }
  /// Throws if the file has been written to, which changes the bytes. Renaming another over it does no harm.
  void check_unchanged() const;

  /// If the bytes are of a mapped file, they no longer count as this process's memory until they are read again.
  static void release(std::span<const std::byte> bytes);

 private:
  std::filesystem::path path_;
  int descriptor_;
  struct stat when_mapped_ {};
  std::string_view bytes_;
};

}  // namespace anybatch
