#include "data/arrays/array_writer.hpp"

#include <iconv.h>
#include <minizip/zip.h>

#include <algorithm>
#include <memory>
#include <system_error>
#include <utility>

#include "base/error.hpp"
#include "base/rows.hpp"
#include "base/system/files.hpp"
#include "data/arrays/npy.hpp"

namespace anybatch {
namespace fs = std::filesystem;
namespace {

fs::path folder_of(const fs::path& path) { return fs::absolute(path).parent_path(); }

/// NumPy holds text as UTF-32, padded with zeros to one length. A byte that is not UTF-8 becomes U+FFFD.
void write_text_npy(const std::vector<std::string>& lines, const OpenFile& file) {
  const std::unique_ptr<void, decltype(&iconv_close)> converter(iconv_open("UTF-32LE", "UTF-8"), iconv_close);
  std::size_t longest = 1;
  for (const std::string& line : lines) longest = std::max(longest, line.size());
  const std::string header = npy_header(fmt::format("<U{}", longest), {std::ssize(lines)});
  file.write(0, std::as_bytes(std::span(header)));
  for (std::string line : lines) {
    std::u32string wide(longest, U'\0');
    char* from = line.data();
    char* to = reinterpret_cast<char*>(wide.data());
    std::size_t from_left = line.size();
    std::size_t to_left = 4 * longest;
    while (iconv(converter.get(), &from, &from_left, &to, &to_left) != 0 && from_left > 0) {
      wide[longest - to_left / 4] = U'\uFFFD';
      ++from, --from_left;
      to += 4, to_left -= 4;
    }
    file.write(file.size(), std::as_bytes(std::span(wide)));
  }
}

}  // namespace

ArrayWriter::ArrayWriter(const fs::path& path) : path_(path), spool_(folder_of(path), OpenFile::Mode::scratch) {}

void ArrayWriter::append(const std::string& name, const TensorView& piece, int axis) {
  auto array = std::ranges::find(arrays_, name, &Array::name);
  if (array == arrays_.end()) {
    if (!arrays_.empty() && path_.extension() == ".npy") {
      throw Error(
          ErrorKind::bad_option,
          fmt::format("'{}' can hold one array, but there are '{}' and '{}'", path_.string(), arrays_[0].name, name),
          "write an .npz instead");
    }
    array = arrays_.insert(array, {name, piece.dtype(), axis, piece.shape(), {}});
  } else {
    if (array->dtype != piece.dtype() || array->shape.size() != piece.shape().size()) {
      throw Error(ErrorKind::bad_input,
                  fmt::format("'{}' has another type or rank for some samples than for others", name),
                  "run those samples apart");
    }
    for (int i = 0; i < std::ssize(array->shape); ++i) {
      array->shape[i] = i == axis ? array->shape[i] + piece.shape()[i] : std::max(array->shape[i], piece.shape()[i]);
    }
  }
  array->pieces.push_back({piece.shape(), spool_.size()});
  spool_.write(spool_.size(), piece.bytes());
}

void ArrayWriter::add_text(std::string name, std::vector<std::string> lines) {
  texts_.emplace_back(std::move(name), std::move(lines));
}

void ArrayWriter::write_npy(const Array& array, const OpenFile& file) const {
  const std::string header = npy_header(npy_type(array.dtype), array.shape);
  file.write(0, std::as_bytes(std::span(header)));
  const int64_t bytes = element_count(array.shape) * static_cast<int64_t>(size_of(array.dtype));
  if (bytes == 0) return;
  // A piece is one run of bytes for each position on the axes before the one that joins.
  const int64_t runs = element_count(Shape(array.shape.begin(), array.shape.begin() + array.axis));
  int64_t offset = std::ssize(header);
  for (const Piece& piece : array.pieces) {
    Tensor stored(array.dtype, piece.shape);
    spool_.read(piece.offset, stored.mutable_bytes());
    Shape full = array.shape;
    if (!full.empty()) full[array.axis] = piece.shape[array.axis];
    const Tensor padded = with_shape(stored, full);
    const int64_t run = std::ssize(padded.bytes()) / runs;
    for (int64_t i = 0; i < runs; ++i) file.write(offset + i * (bytes / runs), padded.bytes().subspan(i * run, run));
    offset += run;
  }
}

void ArrayWriter::write_npz(const fs::path& file) const {
  const auto check = [&](bool succeeded) {
    if (succeeded) return;
    throw Error(ErrorKind::bad_file,
                fmt::format("cannot write '{}': {}", path_.string(), std::generic_category().message(errno)));
  };
  std::unique_ptr<void, int (*)(zipFile)> zip(zipOpen64(file.c_str(), APPEND_STATUS_CREATE),
                                              [](zipFile unfinished) { return zipClose(unfinished, nullptr); });
  check(zip != nullptr);
  const auto add = [&](const std::string& name, const auto& write) {
    const OpenFile npy(folder_of(path_), OpenFile::Mode::scratch);
    write(npy);
    constexpr uLong utf8_name = 1 << 11;
    constexpr int64_t block = 1 << 20;
    const zip_fileinfo info{.tmz_date = {.tm_mday = 1, .tm_year = 1980}};
    check(zipOpenNewFileInZip4_64(zip.get(), (name + ".npy").c_str(), &info, nullptr, 0, nullptr, 0, nullptr, 0, 0, 0,
                                  0, 0, 0, nullptr, 0, 0, utf8_name, 1) == ZIP_OK);
    for (int64_t offset = 0; offset < npy.size(); offset += block) {
      const std::string bytes = npy.read_text(offset, block);
      check(zipWriteInFileInZip(zip.get(), bytes.data(), bytes.size()) == ZIP_OK);
    }
    check(zipCloseFileInZip(zip.get()) == ZIP_OK);
  };
  for (const Array& array : arrays_) add(array.name, [&](const OpenFile& npy) { write_npy(array, npy); });
  for (const auto& text : texts_) add(text.first, [&](const OpenFile& npy) { write_text_npy(text.second, npy); });
  check(zipClose(zip.release(), nullptr) == ZIP_OK);
}

void ArrayWriter::finish() const {
  if (path_.extension() != ".npy") return write_atomically(path_, [&](const fs::path& file) { write_npz(file); });
  write_atomically(path_, [&](const fs::path& file) {
    try {
      write_npy(arrays_.at(0), {file, OpenFile::Mode::create});
    } catch (const Error& error) {
      throw error.within(fmt::format("'{}'", path_.string()));
    }
  });
  for (const auto& [name, lines] : texts_) {
    std::string text;
    for (const std::string& line : lines) text += line + '\n';
    write_atomically(text_beside(path_, name), text);
  }
}

fs::path ArrayWriter::text_beside(const fs::path& path, const std::string& name) {
  return fmt::format("{}.{}.txt", path.string(), name);
}

}  // namespace anybatch
