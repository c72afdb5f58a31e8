#include "base/files.hpp"

#include <fstream>
#include <random>
#include <system_error>

#include "base/error.hpp"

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
  const std::uintmax_t size = fs::file_size(path, failure);
  if (failure) throw file_error("read", path, failure);
  std::string bytes(size, '\0');
  std::ifstream file(path, std::ios::binary);
  if (!file.read(bytes.data(), std::ssize(bytes))) throw file_error("read", path);
  return bytes;
}

std::string read_start(const fs::path& path) {
  std::string bytes(64, '\0');
  std::ifstream file(path, std::ios::binary);
  bytes.resize(file.read(bytes.data(), std::ssize(bytes)).gcount());
  return bytes;
}

void write_atomically(const fs::path& path, const std::function<void(const fs::path&)>& write) {
  const fs::path temporary = path.parent_path() / fmt::format(".anybatch-{:08x}.tmp", std::random_device{}());
  std::error_code failure;
  try {
    write(temporary);
    fs::rename(temporary, path, failure);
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
