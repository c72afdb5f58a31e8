#pragma once

#include "server/models/catalogue.hpp"

namespace anybatch::server {

/// Adds the models of a folder in Triton's layout. One that cannot be served is logged with the remedy, and passed
/// over.
void add_repository(Catalogue& catalogue, const std::filesystem::path& folder, const Options& options);

}  // namespace anybatch::server
