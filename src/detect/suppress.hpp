#pragma once

#include <vector>

#include "anybatch/detect.hpp"

namespace anybatch {

/// Of `objects`, which come the best first, those that no better one of their class overlaps too much. The order stays.
std::vector<Detection> suppress(std::vector<Detection> objects, const DetectOptions& options);

}  // namespace anybatch
