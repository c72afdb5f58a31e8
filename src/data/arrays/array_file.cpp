#include "data/arrays/array_file.hpp"

#include <algorithm>
#include <cstring>
#include <optional>
#include <vector>

#include "base/error.hpp"
#include "data/arrays/npy.hpp"
#include "data/arrays/zip.hpp"
#include "data/images/codecs.hpp"
#include "data/open_file.hpp"

namespace anybatch {
namespace fs = std::filesystem;
namespace {

/// The limit on the unpacked size of one .npz's compressed arrays, which go to a temporary file.
constexpr int64_t max_unpacked_bytes = int64_t{16} << 30;
constexpr int64_t block_bytes = 1 << 20;

/// The row-major tensor of `shape` from `stored`, whose first axis varies fastest.
Tensor from_fortran_order(const Tensor& stored, const Shape& shape) {
  Tensor tensor(stored.dtype(), shape);
  const auto width = static_cast<int64_t>(size_of(stored.dtype()));
  const Strides strides = dense_strides(shape);
  Shape index(shape.size(), 0);
  int64_t to = 0;
  for (int64_t from = 0; from < stored.size(); ++from) {
    std::memcpy(&tensor.mutable_bytes()[to * width], &stored.bytes()[from * width], width);
    for (std::size_t axis = 0; axis < shape.size(); ++axis) {
      to += strides[axis];
      if (++index[axis] < shape[axis]) break;
      to -= strides[axis] * shape[axis];
      index[axis] = 0;
    }
  }
  return tensor;
}

/// Reads runs of `run` bytes that begin `step` apart. Runs that lie close share a read.
void read_runs(const OpenFile& file, int64_t offset, int64_t run, int64_t step, std::span<std::byte> into) {
  if (run == step) return file.read(offset, into);
  const int64_t runs = std::ssize(into) / run;
  const int64_t at_once = step > 4096 ? 1 : block_bytes / step;
  std::vector<std::byte> block;
  for (int64_t first = 0; first < runs; first += at_once) {
    const int64_t count = std::min(at_once, runs - first);
    block.resize((count - 1) * step + run);
    file.read(offset + first * step, block);
    for (int64_t i = 0; i < count; ++i) std::memcpy(&into[(first + i) * run], &block[i * step], run);
  }
}

using Opener = decltype(StoredArray::open);

std::string quoted(const fs::path& path) { return fmt::format("'{}'", path.string()); }

/// The header was parsed earlier, so reopening must check that the file has not changed since.
Opener opener_of(const fs::path& path) {
  const auto last_change = [path] {
    std::error_code absent;  // Opening it will say so.
    return fs::last_write_time(path, absent);
  };
  return [path, last_change, known = last_change()] {
    auto file = std::make_shared<const OpenFile>(path, OpenFile::Mode::read);
    if (last_change() != known) throw Error(ErrorKind::bad_file, quoted(path) + " changed while it was read");
    return file;
  };
}

/// The .npy that takes up `length` bytes of a file from `offset` on; nothing if it holds text.
std::optional<StoredArray> array_in(const Opener& open, int64_t offset, int64_t length) {
  std::optional<StoredArray> array =
      parse_npy_header(open()->read_text(offset, std::min(length, max_npy_header_bytes)));
  if (!array) return array;
  const int64_t needed = element_count(array->shape) * static_cast<int64_t>(size_of(array->dtype));
  if (length - array->offset != needed) {
    throw Error(ErrorKind::bad_file,
                fmt::format("a {} {} array takes {} bytes, but {} follow the header", name_of(array->dtype),
                            to_string(array->shape), needed, length - array->offset),
                length - array->offset < needed ? "the file is cut short; save or copy it again"
                                                : "save one array in each .npy file");
  }
  array->open = open;
  array->offset += offset;
  return array;
}

std::map<std::string, StoredArray> arrays_in(const fs::path& path, std::shared_ptr<const OpenFile>& unpacked) {
  const Opener open_archive = opener_of(path);
  const std::shared_ptr<const OpenFile> archive = open_archive();
  int64_t room = max_unpacked_bytes;
  std::map<std::string, StoredArray> arrays;
  for (const ZipEntry& entry : zip_entries(*archive)) {
    if (!entry.name.ends_with(".npy")) continue;
    if (entry.compressed && !unpacked) {
      unpacked = std::make_shared<const OpenFile>(fs::temp_directory_path(), OpenFile::Mode::scratch);
    }
    const int64_t offset = entry.compressed ? unpacked->size() : entry.offset;
    if (entry.compressed && (room -= entry.size) < 0) {
      throw Error(ErrorKind::bad_file, "it unpacks to more than the limit of 16 GiB",
                  "save it without compression, which has no limit");
    }
    check_zip_entry(*archive, entry, entry.compressed ? unpacked.get() : nullptr);
    const std::string name = entry.name.substr(0, entry.name.size() - 4);
    const Opener open = entry.compressed ? Opener([unpacked] { return unpacked; }) : open_archive;
    try {
      if (const auto array = array_in(open, offset, entry.size)) arrays[name] = *array;
    } catch (const Error& error) {
      throw error.within(fmt::format("array '{}'", name));
    }
  }
  return arrays;
}

}  // namespace

Tensor StoredArray::read(int axis, int64_t first, int64_t count) const {
  Shape part = shape;
  part.at(axis) = count;
  Tensor tensor(dtype, part);
  if (tensor.size() == 0) return tensor;
  const auto width = static_cast<int64_t>(size_of(dtype));
  const int64_t position = width * element_count(fortran_order ? Shape(shape.begin(), shape.begin() + axis)
                                                               : Shape(shape.begin() + axis + 1, shape.end()));
  const std::span<std::byte> bytes = tensor.mutable_bytes();
  read_runs(*open(), offset + first * position, count * position, shape[axis] * position, bytes);
  if (big_endian) {
    for (int64_t i = 0; i < tensor.size(); ++i) std::ranges::reverse(bytes.subspan(i * width, width));
  }
  if (dtype == DType::boolean) {  // NumPy takes any byte but 0 for true; C++ allows only 1.
    for (std::byte& flag : bytes) flag = std::min(flag, std::byte{1});
  }
  return fortran_order ? from_fortran_order(tensor, part) : tensor;
}

Tensor StoredArray::read() const {
  if (!shape.empty()) return read(0, 0, shape[0]);
  StoredArray single = *this;
  single.shape = {1};
  return single.read().reshaped({});
}

FileKind kind_of(const fs::path& path) {
  std::error_code unreadable;  // Opening it will say why.
  if (fs::is_directory(path, unreadable)) return FileKind::folder;
  const std::string start = OpenFile(path, OpenFile::Mode::read).read_text(0, 16);
  if (start.starts_with(npy_magic)) return FileKind::npy;
  if (start.starts_with("PK\x03\x04")) return FileKind::npz;
  return is_image(start) ? FileKind::image : FileKind::other;
}

StoredArray open_npy(const fs::path& path) {
  const StoredArray bytes = open_raw(path);
  try {
    if (const auto array = array_in(bytes.open, 0, bytes.shape[0])) return *array;
    throw Error(ErrorKind::bad_file, "the array holds text, not numbers");
  } catch (const Error& error) {
    throw error.within(quoted(path));
  }
}

std::map<std::string, StoredArray> open_npz(const fs::path& path, std::shared_ptr<const OpenFile>& scratch) {
  try {
    return arrays_in(path, scratch);
  } catch (const Error& error) {
    throw error.within(quoted(path));
  }
}

std::map<std::string, StoredArray> open_npz(const fs::path& path) {
  std::shared_ptr<const OpenFile> scratch;
  return open_npz(path, scratch);
}

StoredArray open_raw(const fs::path& path) {
  const Opener open = opener_of(path);
  return {.dtype = DType::u8, .shape = {open()->size()}, .open = open};
}

}  // namespace anybatch
