#include "data/formats.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <set>

#include "base/error.hpp"
#include "data/arrays/npy.hpp"
#include "data/images/codecs.hpp"
#include "data/open_file.hpp"

namespace anybatch {
namespace fs = std::filesystem;
namespace {

using namespace std::string_view_literals;

struct Signature {
  std::string_view format;
  std::string_view bytes;
  std::size_t offset = 0;
};

/// Magic numbers. None is shorter than three bytes, or raw numbers would often match by chance.
constexpr auto signatures = std::to_array<Signature>({
    {"a NumPy array", npy_magic},
    {"a zip archive or an .npz", "PK\3\4"},
    {"a gzip archive", "\x1f\x8b\x08"},
    {"a bzip2 archive", "1AY&SY", 4},
    {"an xz archive", "\xfd\x37zXZ"},
    {"a Zstandard archive", "\x28\xb5\x2f\xfd"},
    {"a 7z archive", "7z\xbc\xaf"},
    {"a RAR archive", "Rar!\x1a"},
    {"a tar archive", "ustar", 257},
    {"an HDF5 file", "\x89HDF"},
    {"a MATLAB file", "MATLAB "},
    {"a Parquet file", "PAR1"},
    {"an Arrow file", "ARROW1"},
    {"an SQLite database", "SQLite format"},
    {"an Office document", "\xd0\xcf\x11\xe0"},
    {"a PDF document", "%PDF-"},
    {"a Python pickle", "\x80\x04\x95"},
    {"a Python pickle", "\x80\x05\x95"},
    {"a Python pickle", "cnumpy", 2},
    {"a PyTorch checkpoint", "\x80\x02\x8a\x0a"},
    {"a safetensors file", "\0\0\0\0{\""sv, 4},
    {"a GGUF model", "GGUF"},
    {"a TensorFlow Lite model", "TFL3", 4},
    {"a TensorRT plan", "ftrt"},
    {"a TensorRT plan", "ptrt"},
    {"an anybatch engine", "ANYBATCH"},
    {"a WAV recording", "WAVE", 8},
    {"an AIFF recording", "AIFF", 8},
    {"a FLAC recording", "fLaC"},
    {"an Ogg recording", "OggS"},
    {"an MP3 recording", "ID3\3"},
    {"an MP3 recording", "ID3\4"},
    {"an AVI video", "AVI ", 8},
    {"a Matroska video", "\x1a\x45\xdf\xa3"},
    {"an MP4, HEIC or AVIF file", "ftyp", 4},
    {"a JPEG 2000 image", "jP  ", 4},
    {"a JPEG XL image", "JXL ", 4},
    {"an OpenEXR image", "\x76\x2f\x31\x01"},
    {"a Netpbm image", "P5\n"},
    {"a Netpbm image", "P6\n"},
    {"a DICOM image", "DICM", 128},
    {"a NIfTI image", "n+1\0"sv, 344},
    {"a FITS image", "SIMPLE  ="},
    {"a program", "\177ELF"},
});

/// Formats that have no signature.
constexpr auto formats_by_extension = std::to_array<std::pair<std::string_view, std::string_view>>({
    {".onnx", "an ONNX model"},
    {".pb", "a protobuf message"},
    {".tfrecord", "a TFRecord file"},
    {".pkl", "a Python pickle"},
    {".pickle", "a Python pickle"},
    {".mp3", "an MP3 recording"},
    {".tga", "a TGA image"},
    {".pfm", "a Netpbm image"},
});

bool is_one_of(std::string_view word, std::initializer_list<std::string_view> words) {
  return std::ranges::count(words, word) > 0;
}

/// Numbers with something between them and nothing else, and more of them than chance would give.
bool is_list_of_numbers(std::string_view text) {
  return text.size() >= 8 && text.find_first_not_of("0123456789+-.eE,; \t\r\n\"[]") == std::string_view::npos &&
         text.find_first_of("0123456789") != std::string_view::npos &&
         text.find_first_of(",; \t\r\n") != std::string_view::npos;
}

/// Lines that are dense with numbers beside delimiters. The other columns may hold words in any encoding.
bool is_table(std::string_view text) {
  const auto is_delimiter = [](char c) { return c == ',' || c == ';' || c == '\t' || c == '"'; };
  const auto is_digit = [](char c) { return c >= '0' && c <= '9'; };
  std::size_t bounds = 0;
  for (std::size_t i = 1; i < text.size(); ++i) {
    if (is_digit(text[i]) ? is_delimiter(text[i - 1]) : is_delimiter(text[i]) && is_digit(text[i - 1])) ++bounds;
  }
  const bool has_lines = text.find_first_of("\r\n") != text.find_last_of("\r\n");
  return has_lines && bounds >= std::max<std::size_t>(3, text.size() / 32);
}

/// The text may be cut off in the middle of a character.
bool is_utf8(std::string_view text) {
  int to_follow = 0;
  for (const unsigned char byte : text) {
    const int ones = std::countl_one(byte);
    if ((ones == 1) != (to_follow > 0) || ones > 4) return false;
    to_follow = ones == 1 ? to_follow - 1 : std::max(ones - 1, 0);
  }
  return true;
}

/// Raw numbers can be printable too (0.7F is "333?"), so a file counts as text only if its extension or content also
/// suggests it.
bool is_text(const fs::path& path, std::string start, DType dtype) {
  const std::string extension = extension_of(path);
  if (is_one_of(extension, {".csv", ".tsv"})) return true;
  const bool utf16 = start.starts_with("\xff\xfe") || start.starts_with("\xfe\xff");
  if (utf16) std::erase(start, '\0');
  start.erase(0, utf16 ? 2 : start.starts_with("\xef\xbb\xbf") ? 3 : 0);
  if (start.empty() || !is_printable(start)) return false;
  if (is_one_of(extension, {".txt", ".json", ".jsonl", ".yaml", ".yml", ".xml", ".html", ".md"})) return true;

  const std::size_t header_end = std::min(start.find_first_of("\r\n"), start.size());
  if (is_list_of_numbers(start) || is_list_of_numbers(start.substr(header_end)) || is_table(start)) return true;

  // Any other content is valid for an input of bytes: pixels, or the text that a byte-level model reads.
  const bool has_lines = header_end < start.size();
  if (size_of(dtype) == 1 && (!has_lines || is_one_of(extension, {".bin", ".raw"}))) return false;
  // Varying numbers wider than a byte almost never form a long printable run, or valid UTF-8 with spaces.
  if (std::set(start.begin(), start.end()).size() < 10) return false;
  const bool spaced = has_lines || start.find(' ') != std::string::npos;
  return spaced && (start.size() >= 256 || (start.size() >= 16 && is_utf8(start)));
}

}  // namespace

std::string extension_of(const fs::path& path) {
  std::string extension = path.extension();
  for (char& c : extension) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return extension;
}

std::string_view binary_format_of(const fs::path& path, std::string_view start) {
  if (is_image(start)) return "an image";
  for (const auto& [format, bytes, offset] : signatures) {
    if (start.substr(std::min(offset, start.size())).starts_with(bytes)) return format;
  }
  for (const auto& [extension, format] : formats_by_extension) {
    if (extension == extension_of(path)) return format;
  }
  return {};
}

bool is_printable(std::string_view start) {
  return std::ranges::all_of(start, [](unsigned char c) { return c >= ' ' || c == '\t' || c == '\n' || c == '\r'; });
}

void require_raw(const fs::path& path, DType dtype) {
  const std::string start = OpenFile(path, OpenFile::Mode::read).read_text(0, telling_bytes);
  const auto refusal = [&](std::string_view format, std::string remedy) {
    return Error(ErrorKind::bad_file, fmt::format("'{}' is {}, not raw {}", path.string(), format, name_of(dtype)),
                 std::move(remedy));
  };
  if (start.starts_with("version https://git-lfs")) throw refusal("a Git LFS pointer", "run `git lfs pull`");
  if (const std::string_view format = binary_format_of(path, start); !format.empty()) {
    throw refusal(format, "load it with a library for that format, and save the samples with numpy's save or tofile");
  }
  if (is_text(path, start, dtype)) {
    throw refusal("text", fmt::format("read a table such as CSV with numpy.loadtxt(FILE, '{}', delimiter=','), and "
                                      "save the samples with numpy's save or tofile",
                                      name_of(dtype)));
  }
}

}  // namespace anybatch
