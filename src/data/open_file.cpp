#include "data/open_file.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <system_error>

#include "base/error.hpp"
#include "base/system/signals.hpp"

namespace anybatch {
namespace {

Error failure(std::string_view verb, const std::filesystem::path& path) {
  return {ErrorKind::bad_file,
          fmt::format("cannot {} '{}': {}", verb, path.string(), std::generic_category().message(errno))};
}

}  // namespace

OpenFile::OpenFile(const std::filesystem::path& path, Mode mode) : path_(path) {
  if (mode == Mode::scratch) {
    const HeldSignals while_named;
    std::string name = path / ".anybatch-XXXXXX";
    descriptor_ = mkostemp(name.data(), O_CLOEXEC);
    if (descriptor_ >= 0) unlink(name.c_str());
  } else {
    descriptor_ = open(path.c_str(), O_CLOEXEC | (mode == Mode::read ? O_RDONLY : O_RDWR | O_CREAT | O_TRUNC), 0666);
  }
  if (descriptor_ < 0) throw failure(mode == Mode::read ? "read" : "write to", path);
}

OpenFile::~OpenFile() { close(descriptor_); }

std::int64_t OpenFile::size() const {
  const std::int64_t end = lseek(descriptor_, 0, SEEK_END);
  if (end < 0) throw failure("read", path_);
  return end;
}

void OpenFile::read(std::int64_t offset, std::span<std::byte> into) const {
  while (!into.empty()) {
    const ssize_t count = pread(descriptor_, into.data(), into.size(), offset);
    if (count < 0) throw failure("read", path_);
    if (count == 0) throw Error(ErrorKind::bad_file, fmt::format("'{}' shrank while it was read", path_.string()));
    into = into.subspan(count);
    offset += count;
  }
}

std::string OpenFile::read_text(std::int64_t offset, std::int64_t count) const {
  std::string text(std::clamp<std::int64_t>(size() - offset, 0, count), '\0');
  read(offset, std::as_writable_bytes(std::span(text)));
  return text;
}

void OpenFile::write(std::int64_t offset, std::span<const std::byte> bytes) const {
  while (!bytes.empty()) {
    const ssize_t count = pwrite(descriptor_, bytes.data(), bytes.size(), offset);
    if (count < 0) throw failure("write to", path_);
    bytes = bytes.subspan(count);
    offset += count;
  }
}

}  // namespace anybatch
