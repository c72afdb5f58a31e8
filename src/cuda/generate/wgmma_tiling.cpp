#include "cuda/generate/wgmma_tiling.hpp"

#include <fmt/core.h>

#include <algorithm>

namespace anybatch::cuda::wgmma {
namespace {

constexpr int64_t swizzle_alignment = 1024;
/// The driver keeps this much of an SM's shared memory for each block.
constexpr int64_t reserved_per_block = 1024;
constexpr int64_t barrier_bytes = 512;
constexpr int64_t most_stages = 12;
constexpr int64_t most_box_rows = 1024;

/// {row blocks, team size, teams, columns, blocks per SM}. The large serve large batches, the small fill the GPU at
/// batch 1.
constexpr std::array<Tiling, 18> shapes{{{2, 1, 2, 128, 1},
                                         {1, 3, 1, 128, 1},
                                         {1, 2, 1, 256, 1},
                                         {1, 1, 2, 256, 1},
                                         {1, 1, 2, 128, 1},
                                         {4, 1, 2, 64, 1},
                                         {2, 1, 3, 64, 1},
                                         {2, 1, 3, 32, 1},
                                         {4, 1, 3, 32, 1},
                                         {4, 1, 3, 16, 1},
                                         {1, 2, 1, 128, 2},
                                         {1, 2, 1, 64, 2},
                                         {1, 1, 1, 128, 2},
                                         {1, 1, 1, 64, 2},
                                         {1, 1, 1, 32, 2},
                                         {1, 1, 1, 16, 2},
                                         {1, 1, 1, 32, 1},
                                         {1, 1, 1, 16, 1}}};

int64_t reach(const Layer& layer, int axis) {
  return (layer.conv.weights.shape()[axis + 1] - 1) * layer.conv.geometry.dilation.at(axis);
}

bool can_have_halo(const Layer& layer) {
  const op::Conv& geometry = layer.conv.geometry;
  const auto suits = [&](int axis) {
    return geometry.stride.at(axis) == 1 &&
           geometry.pad_after.at(axis) <= std::min(geometry.pad_before.at(axis), reach(layer, axis));
  };
  return layer.taps() > 1 && layer.taps() <= 25 && suits(0) && suits(1) && !layer.staged_residual;
}

int64_t steps_of(const Layer& layer, const Tiling& tiling) {
  return layer.chunks * (tiling.halo_pitch > 0 ? 1 : layer.taps());
}

int64_t tile_count(const Layer& layer, const Tiling& tiling, int64_t batch) {
  const kernel::Conv& conv = layer.conv;
  const int64_t rows = tiling.halo_pitch > 0
                           ? conv.image[0] * (conv.image[1] + conv.geometry.pad_before[0]) * tiling.halo_pitch
                           : conv.epilogue.loops[0];
  return ceil_div(batch * rows, tiling.rows()) * ceil_div(layer.columns(), tiling.columns);
}

std::optional<Tiling> fit(const Layer& layer, Tiling tiling, bool halo, const Gpu& gpu) {
  const int64_t column_tiles = ceil_div(layer.columns(), tiling.columns);
  const int64_t weight_tile = tiling.columns * layer.chunk_bytes;
  const int64_t all_weights = layer.chunks * layer.taps() * weight_tile;
  const bool alone = tiling.warpgroups() == 1;
  if (halo) tiling.halo_pitch = layer.conv.image[2] + layer.conv.geometry.pad_before[1];
  tiling.image_rows = tiling.rows() + (halo ? reach(layer, 0) * tiling.halo_pitch + reach(layer, 1) : 0);
  tiling.resident_weights = halo || (!alone && all_weights <= 32 * 1024);
  tiling.fixed_columns = tiling.resident_weights || alone || gpu.sm_count % column_tiles == 0 || layer.columns() > 4096;

  const int64_t block_row_bytes = tiling.block_row_bytes(layer.stored);
  const int64_t blocks =
      tiling.row_blocks * tiling.columns * static_cast<int64_t>(size_of(layer.stored)) / block_row_bytes;
  tiling.staging_blocks = layer.staged_residual ? blocks : halo ? 1 : 2;
  const int64_t staging =
      layer.staged_result ? 4 * tiling.warpgroups() * tiling.staging_blocks * 16 * block_row_bytes : 0;
  const int64_t channel_values =
      tiling.columns * (tiling.fixed_columns ? 1 : column_tiles) * std::ssize(layer.channel_values) * 4;
  const int64_t resident = tiling.resident_weights ? all_weights : 0;
  const int64_t spare = gpu.shared_bytes_per_sm / tiling.blocks_per_sm - reserved_per_block - staging - channel_values -
                        barrier_bytes - round_up(resident, swizzle_alignment);

  tiling.image_stage_bytes = round_up(tiling.image_rows * layer.chunk_bytes, swizzle_alignment);
  const int64_t weight_stage = tiling.resident_weights ? 0 : weight_tile;
  const int64_t rounding = weight_stage % swizzle_alignment;
  tiling.stages = std::min((spare - rounding) / (tiling.image_stage_bytes + weight_stage),
                           halo && layer.chunks < 4 ? 4 : most_stages);
  // A small block leaves room on its SM for the next kernel to start early.
  if (alone) tiling.stages = std::min(tiling.stages, std::max<int64_t>(steps_of(layer, tiling), 2));
  if (tiling.stages < (halo || alone ? 2 : 3) || tiling.image_rows > most_box_rows) return std::nullopt;

  tiling.weights_offset = tiling.stages * tiling.image_stage_bytes;
  tiling.staging_offset = tiling.weights_offset + round_up(resident + tiling.stages * weight_stage, swizzle_alignment);
  tiling.channel_values_offset = tiling.staging_offset + staging;
  tiling.barriers_offset = tiling.channel_values_offset + channel_values;
  tiling.shared_bytes = tiling.barriers_offset + barrier_bytes;
  return tiling;
}

}  // namespace

bool Layer::is_pointwise() const {
  const op::Conv& geometry = conv.geometry;
  return taps() == 1 && geometry.stride[0] * geometry.stride[1] == 1 && conv.result[1] == conv.image[1] &&
         conv.result[2] == conv.image[2];
}

int64_t Tiling::block_row_bytes(DType stored) const {
  return std::min<int64_t>(columns * static_cast<int64_t>(size_of(stored)), 128);
}

std::string Tiling::name() const {
  return fmt::format("wgmma {}x{}{}{}{}", rows(), columns, teams > 1 ? fmt::format(" {} teams", teams) : "",
                     blocks_per_sm > 1 ? " 2/SM" : "", halo_pitch > 0 ? " halo" : "");
}

std::vector<Tiling> tilings_of(const Layer& layer, const Setting& setting) {
  const int64_t fewest_columns = size_of(layer.stored) == 1 ? 32 : 16;
  std::vector<Tiling> tilings;
  for (const Tiling& shape : shapes) {
    if (shape.columns < fewest_columns || (shape.columns > fewest_columns && shape.columns >= 2 * layer.columns()))
      continue;
    for (const bool halo : {false, true}) {
      if (halo && (setting.sizes_vary || !can_have_halo(layer))) continue;  // A halo bakes in the image's width.
      const std::optional<Tiling> tiling = fit(layer, shape, halo, setting.gpu);
      // An SM to itself helps a lone warpgroup only if it needs the memory.
      const bool wastes_sm = tiling && shape.warpgroups() * shape.blocks_per_sm == 1 &&
                             2 * (tiling->shared_bytes + reserved_per_block) <= setting.gpu.shared_bytes_per_sm;
      if (tiling && !wastes_sm) tilings.push_back(*tiling);
    }
  }
  return tilings;
}

int64_t block_count(const Layer& layer, const Tiling& tiling, const Gpu& gpu, int64_t batch) {
  const int64_t places = gpu.sm_count * tiling.blocks_per_sm;
  const int64_t unit = tiling.fixed_columns ? ceil_div(layer.columns(), tiling.columns) : 1;
  return std::min(tile_count(layer, tiling, batch), std::max(places / unit, int64_t{1}) * unit);
}

double estimated_cycles(const Layer& layer, const Tiling& tiling, const Gpu& gpu, int64_t batch) {
  constexpr int64_t l2_bytes_per_cycle = 40;
  constexpr int64_t start_up = 1500;
  const int64_t depth_bytes = layer.chunks * layer.taps() * layer.chunk_bytes;
  // One instruction takes the longer of its arithmetic and its reads of shared memory.
  const int64_t multiplying =
      tiling.rows() / 64 * depth_bytes / 32 * std::max(tiling.columns / 2, (64 + tiling.columns) / 4);
  const int64_t weights = tiling.columns * depth_bytes / l2_bytes_per_cycle;
  const int64_t row_cost = std::max<int64_t>(layer.chunk_bytes, 64);  // The copy engine takes no less for short rows.
  const int64_t loading = steps_of(layer, tiling) * tiling.image_rows * row_cost / l2_bytes_per_cycle +
                          (tiling.resident_weights ? 0 : weights);
  const int64_t finishing = tiling.rows() * tiling.columns / 8;

  const int64_t tiles = ceil_div(tile_count(layer, tiling, batch),
                                 std::min<int64_t>(block_count(layer, tiling, gpu, batch), gpu.sm_count));
  const int64_t busy = std::max(multiplying, loading);
  const int64_t overlapped = std::max(busy, finishing) + std::min(busy, finishing) / 4;
  const int64_t per_tile = tiling.teams * tiling.blocks_per_sm > 1 ? overlapped : busy + finishing / 2;
  return static_cast<double>(start_up + tiles * per_tile + finishing + (tiling.resident_weights ? weights / 2 : 0));
}

}  // namespace anybatch::cuda::wgmma
