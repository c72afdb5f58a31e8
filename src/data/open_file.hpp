#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>

namespace anybatch {

/// A file that is read or written at any offset, from any thread. Every failure throws an error that names it.
class OpenFile {
 public:
  enum class Mode : std::uint8_t {
    read,
    create,
    scratch,  ///< A new file with no name in the given folder, which vanishes however the process ends.
  };

  OpenFile(const std::filesystem::path& path, Mode mode);
  OpenFile(const OpenFile&) = delete;
  OpenFile& operator=(const OpenFile&) = delete;
  ~OpenFile();

  std::int64_t size() const;
  void read(std::int64_t offset, std::span<std::byte> into) const;
  /// Shorter than `count` if the file ends first.
  std::string read_text(std::int64_t offset, std::int64_t count) const;
  void write(std::int64_t offset, std::span<const std::byte> bytes) const;

 private:
  std::filesystem::path path_;
  int descriptor_ = -1;
};

}  // namespace anybatch
