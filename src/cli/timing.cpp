#include "cli/timing.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "cli/console.hpp"

namespace anybatch::cli {

double Times::total() const { return std::accumulate(seconds.begin(), seconds.end(), 0.0); }

double Times::percentile(double percent) const {
  std::vector<double> ranked = seconds;
  const auto rank = static_cast<std::ptrdiff_t>(std::ceil(percent * static_cast<double>(ranked.size()) / 100));
  const auto at = ranked.begin() + std::clamp<std::ptrdiff_t>(rank - 1, 0, std::ssize(ranked) - 1);
  std::ranges::nth_element(ranked, at);
  return *at;
}

Timer timer_of(std::function<void()> run) {
  return [run = std::move(run)](int count) {
    std::vector<double> seconds(count);
    for (double& each : seconds) {
      const Stopwatch watch;
      run();
      each = watch.seconds();
    }
    return seconds;
  };
}

Times measure(const Timer& timer, double seconds, int runs) {
  const Stopwatch watch;
  Times times{timer(std::max(runs, 1))};
  while (watch.seconds() < seconds) {
    const double wanted = (seconds - watch.seconds()) / std::max(times.mean(), 1e-6);
    const std::vector<double> more = timer(static_cast<int>(std::clamp(wanted, 1.0, 1e4)));
    times.seconds.insert(times.seconds.end(), more.begin(), more.end());
  }
  return times;
}

}  // namespace anybatch::cli
