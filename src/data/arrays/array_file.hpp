#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <string>

#include "anybatch/tensor.hpp"
#include "base/shape.hpp"

namespace anybatch {

class OpenFile;

/// An array on disk, of which only the parts asked for come into memory.
struct StoredArray {
  DType dtype = DType::f32;
  Shape shape;
  bool fortran_order = false;
  bool big_endian = false;
  /// The file is open only while it is read, so that there may be more arrays than descriptors.
  std::function<std::shared_ptr<const OpenFile>()> open;
  int64_t offset = 0;

  /// Positions [first, first + count) along `axis`, dense and in this machine's byte order.
  Tensor read(int axis, int64_t first, int64_t count) const;
  Tensor read() const;
};

enum class FileKind : std::uint8_t { folder, image, npy, npz, other };
/// Decided by the file's content, never its name. Throws if the file does not exist.
FileKind kind_of(const std::filesystem::path& path);

StoredArray open_npy(const std::filesystem::path& path);
/// Arrays of text, such as the names of files, are left out. Compressed ones are appended to `scratch`, a temporary
/// file that is made if it is unset, and that many archives may share.
std::map<std::string, StoredArray> open_npz(const std::filesystem::path& path,
                                            std::shared_ptr<const OpenFile>& scratch);
std::map<std::string, StoredArray> open_npz(const std::filesystem::path& path);
/// The file's bytes as a flat array of uint8.
StoredArray open_raw(const std::filesystem::path& path);

}  // namespace anybatch
