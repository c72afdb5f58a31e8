#pragma once

#include <optional>

#include "cpu/kernels/kernels.hpp"
#include "cpu/routines/routine.hpp"

namespace anybatch::cpu {

/// An epilogue in the form of FinishTile, which most have: scale, bias, activation, residual, clamp, saturate.
struct CommonEpilogue {
  FinishKernel kernel = nullptr;
  std::vector<float> scale;
  std::vector<float> bias;
  std::vector<float> leak;
  /// Computed for each sample, as in a dynamically quantized model. The scale stands in for the constant one.
  std::optional<Access> own_scale;
  std::optional<Access> own_offset;
  std::optional<DType> residual_type;  ///< If there is a residual.
  Access residual;
  bool is_short = false;  ///< Whether it also has the form of ShortFinish.
  FinishTile settings;    ///< The fields that are the same for every tile.
};

/// Turns a product's accumulators into stored results, a tile at a time, while they are in the L1 cache.
class Epilogue {
 public:
  Epilogue(const Plan& plan, const LoopNest& nest);

  /// `corner` holds the counter of each loop at the tile's first element.
  void run(const NestMemory& memory, std::span<const int64_t> corner, const SumTile& tile) const;
  /// For a convolution. `pixel` counts through all the samples of the range.
  void run(const SampleRange& range, int64_t pixel, int64_t channel, SumTile tile) const;

  /// Where a convolution's results go from this pixel and channel on.
  Rows result_rows(const SampleRange& range, int64_t pixel, int64_t channel) const;
  bool is_short() const { return common_ && common_->is_short && pixels_per_sample_ == 0; }
  /// A convolution's epilogue from this pixel and channel on, if the microkernel can apply it in registers.
  std::optional<ShortFinish> as_short(const SampleRange& range, int64_t pixel, int64_t channel) const;

 private:
  std::optional<CommonEpilogue> common_;
  StripEpilogue general_;
  Access store_;
  int64_t result_size_;
  int64_t residual_size_ = 0;
  /// The pixels of one sample, where a tile must be split. 0 if every access is contiguous across samples.
  int64_t pixels_per_sample_ = 0;
};

}  // namespace anybatch::cpu
