#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "anybatch/tensor.hpp"
#include "base/shape.hpp"
#include "data/open_file.hpp"

namespace anybatch {

/// Collects arrays piece by piece on disk, and writes them as one .npz or .npy file that is never seen partly written.
class ArrayWriter {
 public:
  /// Throws at once if the folder of `path` cannot be written to. A name that ends in .npy means one array.
  explicit ArrayWriter(const std::filesystem::path& path);

  /// Joins `piece` to the array `name` along `axis`. On the other axes, pieces are padded with zeros to the largest.
  void append(const std::string& name, const TensorView& piece, int axis);
  /// Adds an array of text. An .npy cannot hold it, so there it becomes the lines of `<path>.<name>.txt`.
  void add_text(std::string name, std::vector<std::string> lines);
  void finish() const;

  static std::filesystem::path text_beside(const std::filesystem::path& path, const std::string& name);

 private:
  struct Piece {
    Shape shape;
    int64_t offset = 0;
  };
  struct Array {
    std::string name;
    DType dtype = DType::f32;
    int axis = 0;
    Shape shape;
    std::vector<Piece> pieces;
  };

  void write_npy(const Array& array, const OpenFile& file) const;
  void write_npz(const std::filesystem::path& file) const;

  std::filesystem::path path_;
  OpenFile spool_;
  std::vector<Array> arrays_;
  std::vector<std::pair<std::string, std::vector<std::string>>> texts_;
};

}  // namespace anybatch
