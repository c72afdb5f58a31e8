#include "base/files.hpp"

#include <unistd.h>

#include <cstdio>
#include <fstream>
#include <memory>
#include <random>
#include <system_error>
#include <tuple>

#include "base/error.hpp"
#include "base/pages.hpp"

namespace anybatch {
namespace fs = std::filesystem;
namespace {

Error file_error(std::string_view verb, const fs::path& path,
                 std::error_code cause = {errno, std::generic_category()}) {
  return {ErrorKind::bad_file, fmt::format("cannot {} '{}': {}", verb, path.string(), cause.message())};
}

}  // namespace

std::string read_file(const fs::path& path) {
  std::error_code failure;
  std::ignore = fs::file_size(path, failure);  // Fails for a folder or a pipe.
  if (failure) throw file_error("read", path, failure);
  // The size is that of the opened file, since a save may give its name to another at any time.
  std::ifstream file(path, std::ios::binary | std::ios::ate);
  if (!file) throw file_error("read", path);
  const auto size = static_cast<std::size_t>(file.tellg());
  std::string bytes;
  bytes.reserve(size);
  prefer_huge_pages(bytes.data(), size);
  bytes.resize(size);
  if (!file.seekg(0).read(bytes.data(), std::ssize(bytes))) throw file_error("read", path);
  return bytes;
}

std::string read_start(const fs::path& path) {
  std::string bytes(64, '\0');
  std::ifstream file(path, std::ios::binary);
  bytes.resize(file.read(bytes.data(), std::ssize(bytes)).gcount());
  return bytes;
}

void write_atomically(const fs::path& path, const std::function<void(const fs::path&)>& write) {
  std::error_code failure;
  const fs::file_status old = fs::status(path, failure);
  if (fs::is_other(old)) return write(path);  // A pipe or a device must not be replaced by a file.
  const fs::path target = fs::exists(old) ? fs::canonical(path, failure) : path;
  const fs::path temporary = target.parent_path() / fmt::format(".anybatch-{:08x}.tmp", std::random_device{}());
  try {
    write(temporary);
    // Or a power cut could keep the new name but lose the content, and some file systems tell of a full disk only now.
    const std::unique_ptr<std::FILE, int (*)(std::FILE*)> written(std::fopen(temporary.c_str(), "re"), std::fclose);
    if (!written || fsync(fileno(written.get())) != 0) throw file_error("write", path);
    if (fs::exists(old)) fs::permissions(temporary, old.permissions(), failure);
    fs::rename(temporary, target, failure);
    if (failure) throw file_error("write", path, failure);
  } catch (...) {
    fs::remove(temporary, failure);
    throw;
  }
}

void write_atomically(const fs::path& path, std::string_view bytes) {
  write_atomically(path, [&](const fs::path& temporary) {
    std::ofstream file(temporary, std::ios::binary);
    file.write(bytes.data(), std::ssize(bytes));
    file.close();
    if (!file) throw file_error("write", path);
  });
}

}  // namespace anybatch
