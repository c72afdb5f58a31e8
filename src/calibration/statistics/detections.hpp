#pragma once

#include <optional>
#include <span>
#include <vector>

#include "calibration/statistics/fidelity.hpp"

namespace anybatch::quant {

/// For each sample, the numbers of some of its rows.
using RowChoice = std::vector<std::vector<int64_t>>;

/// The anchors that give detections, by the samples of a tensor of `scores` that `fidelity` was chosen for. None
/// unless those are probabilities, and most anchors are background.
std::optional<RowChoice> likely_anchors(const Fidelity& fidelity, std::span<const Tensor> scores);

/// Those rows, end to end.
std::vector<float> gathered(const Rows& rows, std::span<const int64_t> chosen);

}  // namespace anybatch::quant
