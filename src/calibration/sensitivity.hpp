#pragma once

#include <functional>
#include <span>
#include <vector>

namespace anybatch::engine {

/// The error that the layers [first, last) cause together in a lower precision.
using GroupTrial = std::function<double(std::size_t first, std::size_t last)>;
constexpr int most_group_trials = 24;

struct Suspect {
  std::size_t layer = 0;
  double harm = 0;  ///< The error that it is estimated to cause.
};

/// The layers, those with the most harm for their `costs` of being raised first, from at most `most_group_trials`
/// trials. Errors add as variances do, so groups of neighbours are halved again and again where that could change
/// which layers to raise. Together they cause `excess` times the error that is allowed.
std::vector<Suspect> rank_suspects(std::span<const double> costs, double excess, const GroupTrial& trial);

}  // namespace anybatch::engine
