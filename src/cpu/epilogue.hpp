#pragma once

#include <optional>

#include "cpu/kernels/kernels.hpp"
#include "cpu/routine.hpp"

namespace anybatch::cpu {

/// An epilogue in the form of FinishTile, which most have: scale, bias, residual, clamp, saturate.
struct CommonEpilogue {
  FinishKernel kernel = nullptr;
  std::vector<float> scale;
  std::vector<float> bias;
  std::optional<DType> residual_type;  ///< If there is a residual.
  Access residual;
  float residual_scale = 1;
  float lowest = 0;
  float highest = 0;
};

/// The common form of `nest`, if it has one that gives the same bits.
std::optional<CommonEpilogue> as_common_epilogue(const Plan& plan, const LoopNest& nest);

/// Turns a product's sums into stored results, a tile at a time, while they are in the L1 cache.
class Epilogue {
 public:
  Epilogue(const Plan& plan, const LoopNest& nest);

  /// How many rows of a panel are best finished at once.
  int64_t rows_at_once() const { return common_ ? 1 : 12; }

  /// `corner` holds the counter of each loop at the tile's first element.
  void run(const Part& part, int64_t sample, std::span<const int64_t> corner, const SumTile& tile) const;
  /// For a convolution. `pixel` counts through all the samples of the part.
  void run(const Part& part, int64_t pixel, int64_t channel, SumTile tile) const;

 private:
  std::optional<CommonEpilogue> common_;
  StripEpilogue general_;
  Access store_;
  int64_t result_size_;
  int64_t residual_size_ = 0;
  /// After this many pixels, those of the next sample start. 0 if every access simply runs on into it.
  int64_t pixels_per_sample_ = 0;
};

}  // namespace anybatch::cpu
