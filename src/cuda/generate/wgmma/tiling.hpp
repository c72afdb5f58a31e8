#pragma once

#include "cuda/generate/wgmma/layer.hpp"

// The ways to tile a convolution for the wgmma kernels, and the shared memory that each needs.
namespace anybatch::cuda::wgmma {

// The M and K of one wgmma instruction.
constexpr int64_t wgmma_rows = 64;
constexpr int64_t wgmma_depth_bytes = 32;
/// From this many columns of accumulators on, consumers need more than an even share of the registers.
constexpr int64_t register_hungry_columns = 192;

struct Tiling {
  int64_t row_blocks;  ///< Of 64 rows, for each warpgroup.
  int64_t team_size;   ///< The warpgroups that share a tile.
  int64_t teams;       ///< The tiles in flight in a block.
  int64_t columns;
  int64_t blocks_per_sm;
  int64_t chained_columns = 0;  ///< The next layer's N, which the same threads accumulate. 0 for none.

  bool promotes = false;  ///< Whether each accumulator has an f32 total beside it.
  int64_t bands = 0;      ///< Of a pool, in one tile.

  /// With a halo, a tile's pixels are loaded once for several filter taps. The padded images are then one flat array
  /// with rows of this many pixels, where the padding after a row or image is also that before the next. 0 for none.
  int64_t halo_pitch = 0;
  /// The rows of the filter that one load serves: all, or one, if the image is too wide for several of its rows to fit.
  int64_t halo_lines = 0;
  int64_t image_rows = 0;         ///< Of one stage.
  bool resident_weights = false;  ///< Loaded once for all of a block's tiles.
  bool fixed_columns = false;     ///< All of a block's tiles have the same columns.
  int64_t stages = 0;
  int64_t staging_blocks = 0;  ///< Buffers for the epilogue's 16-row sub-tiles, for each warp.

  // Shared memory, in bytes and in this order after the image's stages.
  int64_t image_stage_bytes = 0;
  int64_t weights_offset = 0;
  int64_t staging_offset = 0;
  int64_t channel_values_offset = 0;
  int64_t barriers_offset = 0;
  int64_t shared_bytes = 0;

  int64_t rows() const { return wgmma_rows * row_blocks * team_size; }
  int64_t warpgroups() const { return team_size * teams; }
  /// The columns of 64 rows for which a warpgroup holds sums.
  int64_t summed_columns() const { return row_blocks * columns * (promotes ? 2 : 1) + chained_columns; }
  /// Many accumulators need the producer's spare registers, and setmaxnreg frees those only for a whole warpgroup.
  bool moves_registers() const {
    return warpgroups() > 1 && blocks_per_sm == 1 && summed_columns() >= register_hungry_columns;
  }
  /// The consumers, and a producer warp for each layer, or a whole warpgroup if it gives up its registers.
  int64_t threads() const { return 128 * warpgroups() + (moves_registers() ? 128 : chained_columns > 0 ? 64 : 32); }
  /// The width of the sub-tiles in which the epilogue stores results.
  int64_t block_row_bytes(DType stored) const;
  std::string name() const;
};

/// For kernels/wgmma_chain.cuh. The next layer's A operand stays in registers, and its shared memory follows the first
/// layer's.
struct Chain {
  Tiling tiling;
  Layer next;  ///< Its chunks of K are as wide as the first layer's sub-tiles.
  Tiling next_tiling;
};

/// All that fit the layer and the GPU.
std::vector<Tiling> tilings_of(const Layer& layer, const Setting& setting);
std::vector<Chain> chains_of(const Layer& layer, const Layer& next, const Gpu& gpu);

/// One sample's share of M, which with a halo includes the padding. With a pool, M counts bands instead.
Size rows_of_a_sample(const Layer& layer, const Tiling& tiling);
/// `rows` is M.
int64_t block_count(const Layer& layer, const Tiling& tiling, const Gpu& gpu, int64_t rows);

/// Its constants are fitted to the times that ANYBATCH_CUDA_DEBUG prints, of convolutions and linear layers on an H100.
double estimated_cycles(const Layer& layer, const Tiling& tiling, const Gpu& gpu, int64_t rows);
/// Timing only these loses about 1% against timing every tiling.
constexpr Doubt doubt_of_estimates{5, 1.15};
/// A pool also saves the traffic of its loop nest, which no estimate has.
constexpr Doubt doubt_with_a_pool{2, 1.5};

}  // namespace anybatch::cuda::wgmma
