#pragma once

#include <cmath>
#include <cstdint>

namespace anybatch::scoring {

/// A fraction measured on some samples, and the 95% interval for its value on all data like them.
struct Estimate {
  double value = 0;
  double low = 0;
  double high = 0;
};

/// How many standard errors such an interval reaches to each side.
constexpr double z_95 = 1.959964;

/// With Wilson's interval, which holds near 0 and 1 too.
inline Estimate share_of(std::int64_t hits, std::int64_t trials) {
  const auto n = static_cast<double>(trials);
  const double share = static_cast<double>(hits) / n;
  const double prior = z_95 * z_95 / n;
  const double centre = (share + prior / 2) / (1 + prior);
  const double reach = std::sqrt(prior * share * (1 - share) + prior * prior / 4) / (1 + prior);
  return {share, std::fmax(centre - reach, 0), std::fmin(centre + reach, 1)};
}

}  // namespace anybatch::scoring
