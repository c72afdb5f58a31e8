#pragma once

#include "cuda/generate/recipe.hpp"

// The ways to cut a convolution for kernels/wgmma_conv.cuh, and the shared memory that each needs.
namespace anybatch::cuda::wgmma {

/// A convolution as the kernel sees it.
struct Layer {
  kernel::Conv conv;
  DType element;
  DType stored;
  int64_t row_pitch;  ///< From one row of the image to the next, in elements.
  /// A stage holds this much depth of each row: the whole pixel if it is short, else 128 bytes.
  int64_t chunk_bytes;
  int64_t chunks;
  /// Whether the result leaves through shared memory and the copy engine.
  bool staged_result;
  std::optional<int> staged_residual;  ///< The load of the epilogue that arrives the same way.
  std::vector<int> channel_values;     ///< The loads of the epilogue that are a constant for each filter.

  int64_t taps() const { return conv.weights.shape()[1] * conv.weights.shape()[2]; }
  int64_t columns() const { return conv.result[3]; }
  /// Whether the image is already the product's left matrix.
  bool is_pointwise() const;
};

struct Tiling {
  int64_t row_blocks;  ///< Of 64 rows, for each warpgroup.
  int64_t team_size;   ///< The warpgroups that share a tile.
  int64_t teams;       ///< The tiles in flight in a block.
  int64_t columns;
  int64_t blocks_per_sm;

  /// With a halo, a tile's pixels are loaded once for all taps. The padded images then form one flat run of rows this
  /// long, in which the padding after one row or image is also that before the next. 0 for none.
  int64_t halo_pitch = 0;
  int64_t image_rows = 0;         ///< Of one stage.
  bool resident_weights = false;  ///< Loaded once for all of a block's tiles.
  bool fixed_columns = false;     ///< All of a block's tiles have the same columns.
  int64_t stages = 0;
  int64_t staging_blocks = 0;  ///< For each warp.

  // Shared memory, in bytes and in this order after the image's stages.
  int64_t image_stage_bytes = 0;
  int64_t weights_offset = 0;
  int64_t staging_offset = 0;
  int64_t channel_values_offset = 0;
  int64_t barriers_offset = 0;
  int64_t shared_bytes = 0;

  int64_t rows() const { return 64 * row_blocks * team_size; }
  int64_t warpgroups() const { return team_size * teams; }
  /// Many sums need the registers that the producer can spare, which it can give up only as a whole warpgroup.
  bool moves_registers() const { return warpgroups() > 1 && blocks_per_sm == 1 && row_blocks * columns >= 192; }
  int64_t threads() const { return 128 * warpgroups() + (moves_registers() ? 128 : 32); }
  /// The width of the blocks in which results leave.
  int64_t block_row_bytes(DType stored) const;
  std::string name() const;
};

/// All that fit the layer and the GPU.
std::vector<Tiling> tilings_of(const Layer& layer, const Setting& setting);

int64_t block_count(const Layer& layer, const Tiling& tiling, const Gpu& gpu, int64_t batch);
double estimated_cycles(const Layer& layer, const Tiling& tiling, const Gpu& gpu, int64_t batch);

}  // namespace anybatch::cuda::wgmma
