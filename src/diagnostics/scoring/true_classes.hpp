#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "diagnostics/scoring/file_index.hpp"

// The class that each sample really has.
namespace anybatch::scoring {

/// A model's classes.
struct Classes {
  std::int64_t count = 0;              ///< 0 if the model does not tell.
  std::span<const std::string> names;  ///< Empty if they have none.
};

struct TrueClasses {
  std::vector<std::optional<std::int64_t>> by_sample;
  /// The files that have a label but are no sample.
  std::vector<std::string> missing;
  bool is_in_turn = false;  ///< The labels name no files, and go by their order.
};

/// From a table with a column of files and one of classes, or from a table or an .npy that has a class for each sample
/// in turn. `index` has no files where the samples are rows of arrays.
TrueClasses read_classes(const std::filesystem::path& file, const FileIndex& index, std::int64_t samples,
                         const Classes& classes);

/// From the folder of each file, right under `root`. It has a class's name or number; or there is one for each class,
/// in the order of their names.
TrueClasses classes_of_folders(const std::filesystem::path& root, std::span<const std::string> files,
                               const Classes& classes);

}  // namespace anybatch::scoring
