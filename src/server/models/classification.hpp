#pragma once

#include "server/protocol/inference.hpp"

namespace anybatch::server {

/// The best `classes` of each row as "score:index" or "score:index:label". Unless `has_rows`, all is one row.
NamedTensor classify(const NamedTensor& scores, bool has_rows, int64_t classes, const std::vector<std::string>& labels,
                     Lease& lease);

}  // namespace anybatch::server
