#include "cuda/driver/store.hpp"

#include <cstdlib>

#include "base/error.hpp"
#include "base/hash.hpp"
#include "base/system/files.hpp"

namespace anybatch::cuda {
namespace {

constexpr std::size_t checksum_length = 16;

std::string checksum_of(std::string_view value) { return fmt::format("{:016x}", hash_of(value)); }

}  // namespace

std::filesystem::path Store::usual_folder() {
  if (const char* chosen = std::getenv("ANYBATCH_CACHE_DIR")) return chosen;
  if (const char* caches = std::getenv("XDG_CACHE_HOME")) return std::filesystem::path(caches) / "anybatch";
  const char* home = std::getenv("HOME");
  return home != nullptr ? std::filesystem::path(home) / ".cache/anybatch" : "";
}

std::optional<std::string> Store::find(const std::string& key) {
  const std::lock_guard lock(mutex_);
  if (const auto known = entries_.find(key); known != entries_.end()) return known->second;
  if (folder_.empty()) return std::nullopt;
  try {
    const std::string file = read_file(folder_ / key);
    const std::string value = file.substr(std::min(file.size(), checksum_length));
    if (file.starts_with(checksum_of(value))) return entries_[key] = value;
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): what cannot be read is made again.
  }
  return std::nullopt;
}

void Store::put(const std::string& key, const std::string& value) {
  {
    const std::lock_guard lock(mutex_);
    entries_[key] = value;
  }
  if (folder_.empty()) return;
  try {
    std::filesystem::create_directories(folder_);
    write_atomically(folder_ / key, checksum_of(value) + value);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): a read-only or full disk only costs time.
  }
}

void Store::keep(const std::string& key) {
  const std::lock_guard lock(mutex_);
  kept_.try_emplace(key, entries_.at(key));
}

KernelCache Store::kept() const {
  const std::lock_guard lock(mutex_);
  return kept_;
}

}  // namespace anybatch::cuda
