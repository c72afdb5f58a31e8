#include "data/arrays/zip.hpp"

#include <zlib.h>

#include <algorithm>
#include <cstring>
#include <memory>

#include "base/error.hpp"

// Offsets within records are those of PKWARE's APPNOTE.TXT, sections 4.3 and 4.5.3.
namespace anybatch {
namespace {

using std::int64_t;

constexpr int64_t block_bytes = 1 << 20;
constexpr int64_t max_directory_bytes = 16 << 20;
/// The value of a 32-bit field whose real value is in a Zip64 record.
constexpr int64_t see_zip64 = 0xffff'ffff;

Error damaged() { return {ErrorKind::bad_file, "the archive is damaged or cut short", "save or copy it again"}; }

int64_t field(std::string_view record, std::size_t at, std::size_t width) {
  int64_t value = 0;
  if (at + width > record.size()) throw damaged();
  std::memcpy(&value, &record[at], width);
  if (value < 0) throw damaged();
  return value;
}

std::string read_directory(const OpenFile& archive) {
  constexpr int64_t longest_tail = 20 + 22 + 0xffff;  // A Zip64 locator, the end record and its comment.
  const std::string tail = archive.read_text(std::max<int64_t>(archive.size() - longest_tail, 0), longest_tail);
  const std::size_t end = tail.rfind("PK\5\6");
  if (end == std::string::npos) throw damaged();
  int64_t size = field(tail, end + 12, 4);
  int64_t offset = field(tail, end + 16, 4);
  if (end >= 20 && tail.compare(end - 20, 4, "PK\6\7") == 0) {
    const std::string end64 = archive.read_text(field(tail, end - 12, 8), 56);
    size = field(end64, 40, 8);
    offset = field(end64, 48, 8);
  }
  if (size > max_directory_bytes) throw Error(ErrorKind::bad_file, "its directory passes the limit of 16 MiB");
  return archive.read_text(offset, size);
}

void read_zip64_sizes(std::string_view extras, ZipEntry& entry) {
  for (std::size_t at = 0; at < extras.size(); at += 4 + field(extras, at + 2, 2)) {
    if (field(extras, at, 2) != 1) continue;
    std::size_t next = at + 4;
    for (int64_t* value : {&entry.size, &entry.stored_size, &entry.offset}) {
      if (*value != see_zip64) continue;
      *value = field(extras, next, 8);
      next += 8;
    }
  }
}

}  // namespace

std::vector<ZipEntry> zip_entries(const OpenFile& archive) {
  const std::string directory = read_directory(archive);
  std::vector<ZipEntry> entries;
  int64_t room = archive.size();  // A budget, since overlapping entries (a zip bomb) would take unbounded work.
  for (std::string_view record = directory; !record.empty();) {
    const int64_t name_size = field(record, 28, 2);
    const int64_t extras_size = field(record, 30, 2);
    const int64_t record_size = 46 + name_size + extras_size + field(record, 32, 2);
    if (!record.starts_with("PK\1\2") || record_size > std::ssize(record)) throw damaged();
    ZipEntry entry{.name = std::string(record.substr(46, name_size)),
                   .compressed = field(record, 10, 2) != 0,
                   .crc = static_cast<std::uint32_t>(field(record, 16, 4)),
                   .offset = field(record, 42, 4),
                   .stored_size = field(record, 20, 4),
                   .size = field(record, 24, 4)};
    read_zip64_sizes(record.substr(46 + name_size, extras_size), entry);
    const std::string local = archive.read_text(entry.offset, 30);
    entry.offset += 30 + field(local, 26, 2) + field(local, 28, 2);
    if (entry.stored_size > std::min(room, archive.size() - entry.offset)) throw damaged();
    room -= entry.stored_size;
    entries.push_back(std::move(entry));
    record.remove_prefix(record_size);
  }
  return entries;
}

void check_zip_entry(const OpenFile& archive, const ZipEntry& entry, const OpenFile* copy) {
  uLong crc = 0;
  int64_t left = entry.size;
  const auto take = [&](std::span<const Bytef> content) {
    left -= std::ssize(content);
    if (left < 0) throw damaged();
    crc = crc32(crc, content.data(), content.size());
    if (copy != nullptr) copy->write(copy->size(), std::as_bytes(content));
  };
  z_stream stream{};
  if (inflateInit2(&stream, -MAX_WBITS) != Z_OK) throw std::bad_alloc();
  const std::unique_ptr<z_stream, decltype(&inflateEnd)> cleanup(&stream, inflateEnd);
  std::vector<Bytef> stored;
  std::vector<Bytef> unpacked(entry.compressed ? std::min(entry.size, block_bytes) + 1 : 0);
  for (int64_t done = 0; done < entry.stored_size; done += block_bytes) {
    stored.resize(std::min(entry.stored_size - done, block_bytes));
    archive.read(entry.offset + done, std::as_writable_bytes(std::span(stored)));
    if (!entry.compressed) {
      take(stored);
      continue;
    }
    stream.next_in = stored.data();
    stream.avail_in = stored.size();
    do {
      stream.next_out = unpacked.data();
      stream.avail_out = unpacked.size();
      const int status = inflate(&stream, Z_NO_FLUSH);
      if (status != Z_OK && status != Z_STREAM_END && status != Z_BUF_ERROR) throw damaged();
      take({unpacked.data(), stream.next_out});
    } while (stream.avail_out == 0);
  }
  if (left != 0 || crc != entry.crc) throw damaged();
}

}  // namespace anybatch
