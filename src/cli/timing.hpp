#pragma once

#include <functional>
#include <vector>

namespace anybatch::cli {

/// The seconds that each of some runs took.
struct Times {
  std::vector<double> seconds;

  double total() const;
  double mean() const { return total() / static_cast<double>(seconds.size()); }
  /// The nearest rank: 0 is the fastest run and 100 the slowest.
  double percentile(double percent) const;
};

/// Times `count` runs.
using Timer = std::function<std::vector<double>(int count)>;
Timer timer_of(std::function<void()> run);

/// Times at least `runs` runs, and more until `seconds` have passed.
Times measure(const Timer& timer, double seconds, int runs);

}  // namespace anybatch::cli
