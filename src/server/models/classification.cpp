#include "server/models/classification.hpp"

#include <algorithm>
#include <numeric>

#include "data/convert.hpp"

namespace anybatch::server {

NamedTensor classify(const NamedTensor& scores, bool has_rows, int64_t classes, const std::vector<std::string>& labels,
                     Lease& lease) {
  constexpr int64_t bytes_per_class = 96;
  const int64_t rows = has_rows ? scores.shape.front() : 1;
  const int64_t width = element_count({scores.shape.begin() + (has_rows ? 1 : 0), scores.shape.end()});
  const int64_t kept = std::min(classes, width);
  lease.take(rows * kept * bytes_per_class);
  NamedTensor best{scores.name, std::nullopt, has_rows ? Shape{rows, kept} : Shape{kept}};
  const std::vector<double> all = to_doubles(scores.values);
  std::vector<std::size_t> order(width);
  for (int64_t row = 0; row < rows; ++row) {
    const std::span values = std::span(all).subspan(row * width, width);
    std::iota(order.begin(), order.end(), 0);
    // A NaN comes first, where it will be seen.
    const auto rank = [&](std::size_t i) { return std::pair(std::isnan(values[i]) ? -HUGE_VAL : -values[i], i); };
    std::ranges::partial_sort(order, order.begin() + kept, {}, rank);
    for (const std::size_t i : std::span(order).first(kept)) {
      const bool has_label = i < labels.size() && !labels[i].empty();
      best.strings.push_back(
          fmt::format("{:.{}f}:{}{}", values[i], is_float(*scores.type) ? 6 : 0, i, has_label ? ":" + labels[i] : ""));
    }
  }
  return best;
}

}  // namespace anybatch::server
