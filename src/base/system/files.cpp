#include "base/system/files.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <fstream>
#include <optional>
#include <random>
#include <system_error>
#include <tuple>

#include "base/error.hpp"
#include "base/system/pages.hpp"
#include "base/system/signals.hpp"

namespace anybatch {
namespace fs = std::filesystem;
namespace {

Error file_error(std::string_view verb, const fs::path& path,
                 std::error_code cause = {errno, std::generic_category()}) {
  return {ErrorKind::bad_file, fmt::format("cannot {} '{}': {}", verb, path.string(), cause.message())};
}

/// A file that is being written beside the one that it will replace. It has no name until it is whole, so it vanishes
/// however the process ends. While it has one, as it must on NFS, signals wait.
class Draft {
 public:
  explicit Draft(const fs::path& target)
      : target_(target), name_(target.parent_path() / fmt::format(".anybatch-{:08x}.tmp", std::random_device{}())) {
    if (access(descriptors, X_OK) == 0) {
      descriptor_ = open((target.parent_path() / ".").c_str(), O_TMPFILE | O_RDWR | O_CLOEXEC, 0666);
    }
    if (descriptor_ >= 0) return;
    while_named_.emplace();
    descriptor_ = open(name_.c_str(), O_CREAT | O_EXCL | O_RDWR | O_CLOEXEC, 0666);
  }
  Draft(const Draft&) = delete;
  Draft& operator=(const Draft&) = delete;
  ~Draft() {
    if (!is_open()) return;
    if (while_named_) unlink(name_.c_str());
    close(descriptor_);
  }

  bool is_open() const { return descriptor_ >= 0; }
  fs::path path() const { return while_named_ ? name_ : fs::path(descriptors) / std::to_string(descriptor_); }

  /// If it fails, errno says why.
  bool replace_target() {
    // Or a power cut could keep the new name but lose the content, and some file systems tell of a full disk only now.
    if (fsync(descriptor_) != 0) return false;
    if (struct stat old{}; stat(target_.c_str(), &old) == 0) fchmod(descriptor_, old.st_mode & ALLPERMS);
    if (!while_named_) {
      const fs::path nameless = path();
      while_named_.emplace();
      if (linkat(AT_FDCWD, nameless.c_str(), AT_FDCWD, name_.c_str(), AT_SYMLINK_FOLLOW) != 0) return false;
    }
    return rename(name_.c_str(), target_.c_str()) == 0;
  }

 private:
  static constexpr const char* descriptors = "/proc/self/fd";

  fs::path target_;
  fs::path name_;
  std::optional<HeldSignals> while_named_;
  int descriptor_ = -1;
};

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
  Draft draft(fs::exists(old) ? fs::canonical(path, failure) : path);
  if (!draft.is_open()) throw file_error("write", path);
  write(draft.path());
  if (!draft.replace_target()) throw file_error("write", path);
}

void write_atomically(const fs::path& path, std::string_view bytes) {
  write_in_pieces(path, [&](const ByteSink& sink) { sink(bytes); });
}

void write_in_pieces(const fs::path& path, const std::function<void(const ByteSink&)>& produce) {
  write_atomically(path, [&](const fs::path& temporary) {
    std::ofstream file(temporary, std::ios::binary);
    produce([&](std::string_view piece) {
      if (!file.write(piece.data(), std::ssize(piece))) throw file_error("write", path);
    });
    file.close();
    if (!file) throw file_error("write", path);
  });
}

}  // namespace anybatch
