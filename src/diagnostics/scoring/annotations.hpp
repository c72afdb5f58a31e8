#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "diagnostics/scoring/average_precision.hpp"

namespace anybatch::scoring {

/// The boxes of a data set in COCO's format.
struct Annotations {
  struct Image {
    std::string file;
    std::int64_t width = 0;  ///< 0 if it is not given.
    std::int64_t height = 0;
    std::vector<TrueBox> boxes;
  };

  std::vector<Image> images;                       ///< In the order of their ids.
  std::map<std::int64_t, std::string> categories;  ///< Their names, by id.
};

Annotations read_annotations(const std::filesystem::path& file);

}  // namespace anybatch::scoring
