#include "passes/weights.hpp"

#include <algorithm>
#include <cmath>

#include "builder/lazy_constants.hpp"

namespace anybatch {

bool is_coded(const Value& weights) {
  // A window of a few channels, as in a stem, is slow unless it is rewritten, and has few weights anyway.
  return weights.lazy() && weights.lazy()->recipe().codes &&
         (weights.dim(1) * weights.dim(2) == 1 || weights.dim(3) % 8 == 0);
}

float largest_magnitude(const Value& weights) {
  if (const StoredCodes* stored = stored_codes(weights)) return stored->largest_magnitude();
  float largest = 0;
  for (const float weight : weights.constant()->values<float>()) largest = std::max(largest, std::abs(weight));
  return largest;
}

}  // namespace anybatch
