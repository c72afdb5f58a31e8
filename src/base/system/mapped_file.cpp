#include "base/system/mapped_file.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <bit>
#include <map>
#include <mutex>
#include <system_error>

#include "base/error.hpp"

namespace anybatch {
namespace {

struct Mappings {
  std::mutex mutex;
  std::map<std::uintptr_t, std::size_t, std::greater<>> size_by_start;
};

/// Never destroyed, since an engine may be a global that outlives it.
Mappings& mappings() {
  static auto* const all = new Mappings;
  return *all;
}

}  // namespace

MappedFile::MappedFile(const std::filesystem::path& path)
    : path_(path), descriptor_(open(path.c_str(), O_RDONLY | O_CLOEXEC)) {
  const bool is_open = descriptor_ >= 0 && fstat(descriptor_, &when_mapped_) == 0;
  const auto size = static_cast<std::size_t>(when_mapped_.st_size);
  void* const start = is_open ? mmap(nullptr, size, PROT_READ, MAP_PRIVATE, descriptor_, 0) : MAP_FAILED;
  if (start == MAP_FAILED) {
    const std::error_code cause(errno, std::generic_category());
    close(descriptor_);
    throw Error(ErrorKind::bad_file, fmt::format("cannot read '{}': {}", path.string(), cause.message()));
  }
  bytes_ = {static_cast<const char*>(start), size};
  const std::scoped_lock lock(mappings().mutex);
  mappings().size_by_start[std::bit_cast<std::uintptr_t>(start)] = size;
}

MappedFile::~MappedFile() {
  const std::scoped_lock lock(mappings().mutex);
  mappings().size_by_start.erase(std::bit_cast<std::uintptr_t>(bytes_.data()));
  munmap(const_cast<char*>(bytes_.data()), bytes_.size());
  close(descriptor_);
}

void MappedFile::check_unchanged() const {
  struct stat now {};
  if (fstat(descriptor_, &now) == 0 && now.st_size == when_mapped_.st_size &&
      now.st_mtim.tv_sec == when_mapped_.st_mtim.tv_sec && now.st_mtim.tv_nsec == when_mapped_.st_mtim.tv_nsec) {
    return;
  }
  throw Error(ErrorKind::bad_file,
              fmt::format("'{}' has changed, and the engine reads its weights there", path_.string()),
              "build or load the engine again; to replace a file that is in use, rename the new one over it");
}

void MappedFile::release(std::span<const std::byte> bytes) {
  const auto start = std::bit_cast<std::uintptr_t>(bytes.data());
  const std::scoped_lock lock(mappings().mutex);
  const auto found = mappings().size_by_start.lower_bound(start);
  if (found == mappings().size_by_start.end() || start + bytes.size() > found->first + found->second) return;
  const std::uintptr_t into_page = start % sysconf(_SC_PAGESIZE);
  madvise(std::bit_cast<void*>(start - into_page), into_page + bytes.size(), MADV_DONTNEED);
}

}  // namespace anybatch
