#pragma once

#include "server/models/settings.hpp"

namespace anybatch::server {

struct ConfigFile {
  ModelSettings settings;  ///< But for the version and its file.
  std::string file_name;
  std::vector<std::int64_t> versions;  ///< If there are none, the `latest` so many.
  std::size_t latest = 1;
};

/// Reads the config.pbtxt of a model's folder, if it has one. Throws for what would change the replies and cannot be
/// honoured, and logs what is merely ignored.
ConfigFile read_config(const std::filesystem::path& folder, const Options& options);

}  // namespace anybatch::server
