#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "calibration/statistics/statistics.hpp"

// Each method chooses a cut: how many of the histogram's bins lie within the range.
namespace anybatch::quant {
namespace {

using Counts = std::span<const std::int64_t>;

double total(Counts counts) { return static_cast<double>(std::reduce(counts.begin(), counts.end())); }

int percentile_cut(Counts counts) {
  constexpr double clipped_share = 1e-5;
  double spare = total(counts) * clipped_share;
  int cut = Histogram::bins;
  while (cut > 1 && (spare -= static_cast<double>(counts[cut - 1])) >= 0) --cut;
  return cut;
}

/// In units of a bin's width, squared.
double squared_error(Counts counts, int cut, int levels) {
  const double step = static_cast<double>(cut) / levels;
  double error = 0;
  for (int bin = 0; bin < Histogram::bins; ++bin) {
    const double value = bin + 0.5;
    // A value that rounds to zero has its own size as its error, which may be below the usual step^2 / 12.
    const double each =
        bin < cut ? std::min(value * value, step * step / 12) : std::pow(value - cut, 2) + step * step / 12;
    error += each * static_cast<double>(counts[bin]);
  }
  return error;
}

/// The Kullback-Leibler divergence between the histogram clipped at `cut` and its quantization to `levels` steps.
double information_lost(Counts counts, int cut, int levels) {
  const double all = total(counts);
  const double within = total(counts.first(cut));
  double lost = 0;
  for (int level = 0; level < levels; ++level) {
    const int first = level * cut / levels;
    const Counts bins = counts.subspan(first, (level + 1) * cut / levels - first);
    const auto occupied = static_cast<double>(std::ssize(bins) - std::ranges::count(bins, 0));
    const double blurred = occupied > 0 ? total(bins) / occupied / within : 0;
    for (int i = 0; i < std::ssize(bins); ++i) {
      const double clipped = (static_cast<double>(bins[i]) + (first + i == cut - 1 ? all - within : 0)) / all;
      if (clipped == 0) continue;
      if (blurred == 0) return std::numeric_limits<double>::infinity();
      lost += clipped * std::log(clipped / blurred);
    }
  }
  return lost;
}

/// The widest of the cuts that cost least.
int cheapest_cut(Counts counts, int levels, int narrowest, double (*cost)(Counts, int, int)) {
  constexpr int steps = 48;  // So each cut is 2% narrower than the last.
  int best = Histogram::bins;
  double least = std::numeric_limits<double>::infinity();
  for (int cut = Histogram::bins; cut >= narrowest; cut -= std::max(cut / steps, 1)) {
    if (const double own = cost(counts, cut, levels); own < least) {
      least = own;
      best = cut;
    }
  }
  return best;
}

int choose_cut(Counts counts, int levels, CalibMethod method) {
  if (total(counts) == 0) return Histogram::bins;
  if (method == CalibMethod::percentile) return percentile_cut(counts);
  if (method == CalibMethod::mse) return cheapest_cut(counts, levels, 16, squared_error);
  if (method == CalibMethod::entropy) return cheapest_cut(counts, levels + 1, levels + 1, information_lost);
  return Histogram::bins;
}

}  // namespace

float choose_limit(const Histogram& histogram, CalibMethod method) {
  const int cut = choose_cut(histogram.counts(), histogram.extremes().depth > 0 ? 127 : 255, method);
  return histogram.extremes().magnitude * (static_cast<float>(cut) / Histogram::bins);
}

}  // namespace anybatch::quant
