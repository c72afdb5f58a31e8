#include "cuda/generate/wgmma/tiling.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <numeric>

namespace anybatch::cuda::wgmma {
namespace {

constexpr int64_t swizzle_alignment = 1024;
constexpr int64_t barrier_bytes = 512;
/// The most pixels in one TMA im2col load, and in a plain one.
constexpr int64_t most_box_rows = 1024;
constexpr int64_t most_matrix_box_rows = 256;
/// With a halo, the main loop is unrolled over the taps that a stage serves.
constexpr int64_t most_halo_taps = 25;
/// In a narrower image, the padding between the lines costs more than a halo along them saves.
constexpr int64_t least_width_for_line_halo = 48;
/// Nor is that worth timing if the whole filter's halo fits a tile of this many rows and, where N has them, columns.
constexpr int64_t roomy_halo_rows = 128;
constexpr int64_t roomy_halo_columns = 64;
/// Without a halo, a tile's weights stay in shared memory only up to this size; with one along lines, up to this share.
constexpr int64_t most_resident_weight_bytes = int64_t{32} << 10;
constexpr int64_t most_resident_percent = 40;
/// A block that moves along N keeps the per-channel constants of all of N in shared memory, which limits N.
constexpr int64_t most_unfixed_columns = 4096;
/// A thread's register budget under a prologue, for its accumulators and for making a stage's fragments.
constexpr int64_t most_prologue_register_bytes = 640;
/// A tile that pads N to over 5% more than the usual tile would is not worth compiling.
constexpr int64_t usual_columns = 128;
constexpr int64_t most_padded_percent = 105;

constexpr int64_t most_stages = 12;
/// Where a stage serves all taps, a layer with fewer chunks than this gets no more stages.
constexpr int64_t short_halo_stages = 4;
/// Halos, lone warpgroups and chains make do with a double buffer. Other tilings need `fewest_stages`.
constexpr int64_t double_buffer = 2;
constexpr int64_t fewest_stages = 3;
/// A chain loads the next layer's weights two tiles ahead only if the first layer keeps this many stages.
constexpr int64_t wanted_chain_stages = 4;

/// The cost model of `estimated_cycles`. Rates are those of one SM, except DRAM's.
namespace cost {
constexpr int64_t wgmma_columns_per_cycle = 2;
constexpr int64_t shared_bytes_per_cycle = 128;
constexpr int64_t least_tma_row_bytes = 64;  ///< TMA is no faster for shorter rows.
constexpr int64_t l2_share_bytes_per_cycle = 53;
constexpr int64_t most_l2_shares = 4;  ///< One SM can take this many SMs' share of L2's bandwidth, if those are idle.
constexpr int64_t results_per_cycle = 32;
constexpr int64_t results_per_cycle_with_residual = 16;
constexpr int64_t step_latency_cycles = 140;
constexpr int64_t tile_latency_cycles = 700;
constexpr double latency_over_exposed = 6;  ///< An SM that is bound by work still sees a sixth of one tile's latency.
constexpr double shared_bytes_per_cycle_of_delay = 250;
constexpr double dram_bytes_per_cycle = 1800;
}  // namespace cost

// Large tiles suit large batches, and small ones fill the SMs at batch 1.
// clang-format off
constexpr auto shapes = std::to_array<Tiling>({
    // row_blocks  team_size  teams  columns  blocks_per_sm
    {           2,         1,     2,     128,             1},
    {           2,         1,     2,     160,             1},
    {           1,         2,     1,     160,             1},
    {           1,         2,     1,     192,             1},
    {           2,         1,     2,      96,             1},
    {           1,         2,     1,      96,             2},
    {           1,         3,     1,     128,             1},
    {           1,         2,     1,     256,             1},
    {           1,         1,     2,     256,             1},
    {           1,         1,     2,     128,             1},
    {           4,         1,     2,      64,             1},
    {           2,         1,     3,      64,             1},
    {           2,         1,     3,      32,             1},
    {           4,         1,     3,      32,             1},
    {           4,         1,     3,      16,             1},
    {           1,         2,     1,     128,             2},
    {           1,         2,     1,      64,             2},
    {           1,         1,     1,     128,             2},
    {           1,         1,     1,      64,             2},
    {           1,         1,     1,      32,             2},
    {           1,         1,     1,      16,             2},
    {           1,         1,     1,      64,             1},
    {           1,         1,     1,      32,             1},
    {           1,         1,     1,      16,             1},
});

constexpr auto chain_shapes = std::to_array<Tiling>({
    // row_blocks  team_size  teams  columns  blocks_per_sm
    {           1,         3,     1,     128,             1},
    {           1,         2,     1,     128,             1},
    {           1,         2,     1,     256,             1},
    {           1,         3,     1,      64,             1},
    {           1,         2,     1,      64,             2},
    {           1,         2,     1,      32,             2},
    {           1,         1,     1,     256,             1},
    {           1,         1,     1,     128,             2},
    {           1,         1,     1,     128,             1},
});

/// A pool's tile must hold a few lines of the image, or a whole small one.
constexpr auto pool_shapes = std::to_array<Tiling>({
    // row_blocks  team_size  teams  columns  blocks_per_sm
    {           4,         2,     1,      64,             1},
    {           2,         3,     1,      64,             1},
    {           3,         2,     1,      32,             1},
    {           4,         2,     1,      32,             1},
    {           2,         2,     1,     128,             1},
    {           4,         1,     2,      64,             1},
    {           2,         1,     2,     128,             1},
    {           2,         1,     3,      64,             1},
    {           1,         1,     2,     128,             1},
    {           1,         2,     1,      64,             2},
    {           1,         2,     1,      16,             2},
    {           1,         1,     1,      32,             2},
    {           1,         1,     1,      16,             2},
});
// clang-format on

int64_t reach(const Layer& layer, int axis) {
  return (layer.conv.weights.shape()[axis + 1] - 1) * layer.conv.geometry.dilation.at(axis);
}

bool can_have_halo(const Layer& layer) {
  const op::Conv& geometry = layer.conv.geometry;
  if (is_free(layer.conv.image) || is_free(layer.conv.result)) return false;
  const auto suits = [&](int axis) {
    return geometry.stride.at(axis) == 1 &&
           geometry.pad_after.at(axis) <= std::min<int64_t>(geometry.pad_before.at(axis), reach(layer, axis));
  };
  return suits(0) && suits(1) && !layer.staged_residual;
}

int64_t taps_of_a_step(const Layer& layer, const Tiling& tiling) {
  return tiling.halo_lines > 0 ? tiling.halo_lines * layer.conv.weights.shape()[2] : 1;
}

int64_t steps_of(const Layer& layer, const Tiling& tiling) {
  return layer.chunks * layer.taps() / taps_of_a_step(layer, tiling);
}

/// How many tiles a block takes in a row. In a chain, all the tiles along N feed one tile of the next layer.
int64_t run_length(const Layer& layer, const Tiling& tiling) {
  return tiling.chained_columns > 0 ? layer.columns() / tiling.columns : 1;
}

int64_t run_count(const Layer& layer, const Tiling& tiling, int64_t rows) {
  return ceil_div(rows, layer.pool ? tiling.bands : tiling.rows()) * ceil_div(layer.columns(), tiling.columns) /
         run_length(layer, tiling);
}

int64_t blocks_of_a_warp(const Layer& layer, const Tiling& tiling) {
  return tiling.row_blocks * tiling.columns * bytes_of(layer.stored) / tiling.block_row_bytes(layer.stored);
}

/// How many bands of a pool are sure to fit a tile, wherever it starts.
int64_t bands_in(const Layer& layer, const Pool& pool, const Tiling& tiling) {
  const Shape result = layer.conv.result;
  const int64_t pixels = layer.conv.epilogue.loops[0];
  const int64_t width = tiling.halo_pitch > 0 ? tiling.halo_pitch : result[2];
  const int64_t height =
      tiling.halo_pitch > 0 ? layer.conv.image[1] + layer.conv.geometry.pad_before[0] : Size(result[1]);
  const auto row_at = [&](int64_t band, int64_t from_start) {
    const int64_t pixel = band / pool.bands() * pixels +
                          std::clamp<int64_t>(band % pool.bands() * pool.band_step() + from_start, 0, pixels - 1);
    const int64_t line = pixel / result[2];
    return (line / result[1] * height + line % result[1]) * width + pixel % result[2];
  };
  int64_t count = tiling.rows();
  for (int64_t first = 0; first < pool.bands(); ++first) {
    while (count > 0 && row_at(first + count - 1, pool.last_pixel) - row_at(first, pool.first_pixel) >= tiling.rows())
      --count;
  }
  return count;
}

/// Places what follows the weights, which end at `weights_end`.
void place_epilogue(const Layer& layer, Tiling& tiling, int64_t weights_end) {
  // The four warps of a warpgroup each stage their own rows.
  const int64_t staging =
      tiling.warpgroups() * wgmma_rows * tiling.staging_blocks * tiling.block_row_bytes(layer.stored);
  const int64_t columns = tiling.fixed_columns ? tiling.columns : round_up(layer.columns(), tiling.columns);
  tiling.staging_offset = round_up(weights_end, swizzle_alignment);
  const int64_t whole_tiles = tiling.teams * tiling.rows() * (tiling.columns * bytes_of(layer.stored) + 16);
  tiling.channel_values_offset = tiling.staging_offset + (layer.pool ? whole_tiles : layer.staged_result ? staging : 0);
  tiling.barriers_offset =
      tiling.channel_values_offset + columns * std::ssize(layer.channel_values) * bytes_of(DType::f32);
  tiling.shared_bytes = tiling.barriers_offset + barrier_bytes;
}

/// Gives the tiling as many stages as fit in a block's share of shared memory, less `reserved` bytes.
std::optional<Tiling> fit(const Layer& layer, Tiling tiling, const Gpu& gpu, int64_t reserved = 0) {
  const bool halo = tiling.halo_lines > 0;
  const bool serves_all_taps = tiling.halo_lines == layer.conv.weights.shape()[1];
  const int64_t column_tiles = ceil_div(layer.columns(), tiling.columns);
  const int64_t weight_tile = tiling.columns * layer.chunk_bytes;
  const int64_t all_weights = layer.chunks * layer.taps() * weight_tile;
  const int64_t room = gpu.shared_bytes_per_sm / tiling.blocks_per_sm;
  const bool alone = tiling.warpgroups() == 1;
  const bool is_chained = tiling.chained_columns > 0;
  if (halo) tiling.halo_pitch = layer.conv.image[2] + layer.conv.geometry.pad_before[1];
  const int64_t lines_below = (tiling.halo_lines - 1) * layer.conv.geometry.dilation[0];
  tiling.image_rows = tiling.rows() + (halo ? lines_below * tiling.halo_pitch + reach(layer, 1) : 0);
  if (tiling.image_rows > (layer.is_pointwise ? most_matrix_box_rows : most_box_rows)) return std::nullopt;
  if (layer.pool) tiling.bands = bands_in(layer, *layer.pool, tiling);
  if (layer.pool && tiling.bands == 0) return std::nullopt;
  if (!is_chained) {
    const int64_t most_resident = halo ? room * most_resident_percent / 100 : most_resident_weight_bytes;
    tiling.resident_weights = serves_all_taps || (!alone && all_weights <= most_resident);
    tiling.fixed_columns =
        tiling.resident_weights || alone || gpu.sm_count % column_tiles == 0 || layer.columns() > most_unfixed_columns;
  }
  tiling.staging_blocks = layer.staged_residual ? blocks_of_a_warp(layer, tiling) : halo ? 1 : 2;
  tiling.image_stage_bytes = round_up(tiling.image_rows * layer.chunk_bytes, swizzle_alignment);

  tiling.stages = serves_all_taps && layer.chunks < short_halo_stages ? short_halo_stages : most_stages;
  // A small block leaves room on its SM for the next kernel's programmatic dependent launch.
  if (alone)
    tiling.stages = std::clamp(steps_of(layer, tiling) * run_length(layer, tiling), double_buffer, tiling.stages);
  for (; tiling.stages >= (halo || alone || is_chained ? double_buffer : fewest_stages); --tiling.stages) {
    tiling.weights_offset = tiling.stages * tiling.image_stage_bytes;
    const int64_t streamed_weights = tiling.stages * taps_of_a_step(layer, tiling) * weight_tile;
    place_epilogue(layer, tiling, tiling.weights_offset + (tiling.resident_weights ? all_weights : streamed_weights));
    const int64_t bytes = (is_chained ? round_up(tiling.shared_bytes, swizzle_alignment) : tiling.shared_bytes);
    if (bytes + reserved + reserved_shared_bytes <= room) return tiling;
  }
  return std::nullopt;
}

/// Fits a chain whose ring holds the next layer's weights for `tiles_ahead` tiles of the first.
std::optional<Chain> fit(const Layer& layer, Layer next, const Tiling& shape, int64_t tiles_ahead, const Gpu& gpu) {
  next.chunk_bytes = shape.block_row_bytes(layer.stored);
  next.chunks = layer.columns() * bytes_of(layer.stored) / next.chunk_bytes;
  Tiling second{.row_blocks = 1,
                .team_size = shape.team_size,
                .teams = 1,
                .columns = shape.chained_columns,
                .blocks_per_sm = shape.blocks_per_sm};
  second.image_rows = second.rows();
  second.fixed_columns = true;
  second.stages = tiles_ahead * blocks_of_a_warp(layer, shape);
  second.staging_blocks = next.staged_residual ? blocks_of_a_warp(next, second) : 1;
  const int64_t weights = second.stages * second.columns * next.chunk_bytes;
  place_epilogue(next, second, weights);

  const std::optional<Tiling> first = fit(layer, shape, gpu, second.shared_bytes);
  if (!first) return std::nullopt;
  second.weights_offset = round_up(first->shared_bytes, swizzle_alignment);
  place_epilogue(next, second, second.weights_offset + weights);
  return Chain{*first, std::move(next), second};
}

/// The narrowest tile: one fragment of results, 32 bytes wide, or 16 columns of wider results.
int64_t fewest_columns(const Layer& layer) { return size_of(layer.stored) == 1 ? 32 : 16; }

/// The accumulators that a thread has registers for at this occupancy, beside all else that a chain or a promotion
/// keeps.
int64_t most_sums(const Tiling& shape) {
  return shape.warpgroups() * shape.blocks_per_sm > 3         ? 64
         : shape.warpgroups() == 3 || shape.blocks_per_sm > 1 ? 128
                                                              : 192;
}

std::vector<Tiling> tilings_with(const Layer& layer, int64_t halo_lines, const Gpu& gpu) {
  const int64_t fewest = fewest_columns(layer);
  std::vector<Tiling> tilings;
  for (Tiling shape : layer.pool ? std::span<const Tiling>(pool_shapes) : shapes) {
    if (shape.columns < fewest || (shape.columns > fewest && shape.columns >= 2 * layer.columns())) continue;
    if (100 * round_up(layer.columns(), shape.columns) > most_padded_percent * round_up(layer.columns(), usual_columns))
      continue;
    if (layer.prologue && shape.row_blocks * (layer.chunk_bytes + 2 * shape.columns) > most_prologue_register_bytes)
      continue;
    shape.halo_lines = halo_lines;
    shape.promotes = layer.promotion_period > 0;
    if (shape.promotes &&
        (shape.summed_columns() / 2 > most_sums(shape) || layer.promotion_period % taps_of_a_step(layer, shape) != 0))
      continue;
    const std::optional<Tiling> tiling = fit(layer, shape, gpu);
    // A lone warpgroup gains from an occupancy of one block only if it needs the shared memory.
    const bool wastes_sm = tiling && shape.warpgroups() * shape.blocks_per_sm == 1 &&
                           2 * (tiling->shared_bytes + reserved_shared_bytes) <= gpu.shared_bytes_per_sm;
    if (tiling && !wastes_sm) tilings.push_back(*tiling);
  }
  return tilings;
}

}  // namespace

int64_t Tiling::block_row_bytes(DType stored) const {
  const int64_t widest = size_of(stored) == 1 ? 128 : 64;
  return std::gcd(columns, widest) * bytes_of(stored);
}

std::string Tiling::name() const {
  return fmt::format("wgmma {}x{}{}{}{}{}{}", rows(), columns, chained_columns > 0 ? " chain" : "",
                     teams > 1 ? fmt::format(" {} teams", teams) : "", blocks_per_sm > 1 ? " 2/SM" : "",
                     halo_lines > 0 ? fmt::format(" halo {}", halo_lines) : "", bands > 0 ? " pool" : "");
}

std::vector<Tiling> tilings_of(const Layer& layer, const Setting& setting) {
  std::vector<Tiling> tilings = tilings_with(layer, 0, setting.gpu);
  if (setting.sizes_vary || !can_have_halo(layer)) return tilings;  // A halo bakes in the image's width.
  const Shape& filter = layer.conv.weights.shape();
  const auto add = [&](int64_t halo_lines) {
    std::ranges::copy(tilings_with(layer, halo_lines, setting.gpu), std::back_inserter(tilings));
  };
  if (layer.taps() > 1 && layer.taps() <= most_halo_taps) add(filter[1]);
  const bool has_roomy_halo = std::ranges::any_of(tilings, [&](const Tiling& each) {
    return each.halo_lines > 0 && each.rows() >= roomy_halo_rows &&
           each.columns >= std::min(layer.columns(), roomy_halo_columns);
  });
  if (!has_roomy_halo && filter[1] > 1 && filter[2] > 1 && filter[2] <= most_halo_taps &&
      layer.conv.image[2] >= least_width_for_line_halo)
    add(1);
  return tilings;
}

std::vector<Chain> chains_of(const Layer& layer, const Layer& next, const Gpu& gpu) {
  std::vector<Chain> chains;
  for (Tiling shape : chain_shapes) {
    shape.chained_columns = round_up(next.columns(), fewest_columns(next));
    if (layer.columns() % shape.columns != 0 || shape.summed_columns() / 2 > most_sums(shape)) continue;
    std::optional<Chain> chain = fit(layer, next, shape, 2, gpu);
    if (!chain || chain->tiling.stages < wanted_chain_stages) chain = fit(layer, next, shape, 1, gpu);
    if (chain) chains.push_back(std::move(*chain));
  }
  return chains;
}

Size rows_of_a_sample(const Layer& layer, const Tiling& tiling) {
  const kernel::Conv& conv = layer.conv;
  if (layer.pool) return layer.pool->bands();
  if (tiling.halo_pitch == 0) return conv.epilogue.loops[0];
  return conv.image[0] * (conv.image[1] + conv.geometry.pad_before[0]) * tiling.halo_pitch;
}

int64_t block_count(const Layer& layer, const Tiling& tiling, const Gpu& gpu, int64_t rows) {
  const int64_t places = gpu.sm_count * tiling.blocks_per_sm;
  const int64_t unit = tiling.fixed_columns ? ceil_div(layer.columns(), tiling.columns) : 1;
  return std::min(run_count(layer, tiling, rows), std::max(places / unit, int64_t{1}) * unit);
}

double estimated_cycles(const Layer& layer, const Tiling& tiling, const Gpu& gpu, int64_t rows) {
  const int64_t busy_sms = std::min<int64_t>(block_count(layer, tiling, gpu, rows), gpu.sm_count);
  const int64_t run = run_length(layer, tiling);
  const int64_t runs = ceil_div(run_count(layer, tiling, rows), busy_sms);
  const int64_t steps = steps_of(layer, tiling);
  const int64_t depth_bytes = layer.chunks * layer.taps() * layer.chunk_bytes;
  const int64_t chained_weights = tiling.chained_columns * tiling.columns * bytes_of(layer.stored);

  // A tile's cycles in wgmma, in loads and in the epilogue. A wgmma instruction takes the longer of its arithmetic and
  // its shared-memory reads.
  const int64_t instruction =
      std::max(tiling.columns / cost::wgmma_columns_per_cycle,
               (wgmma_rows + tiling.columns) * wgmma_depth_bytes / cost::shared_bytes_per_cycle);
  const int64_t multiplying = tiling.rows() / wgmma_rows *
                              (depth_bytes * instruction + chained_weights / cost::wgmma_columns_per_cycle) /
                              wgmma_depth_bytes;
  const int64_t row_cost = std::max(layer.chunk_bytes, cost::least_tma_row_bytes);
  const int64_t weights = tiling.columns * depth_bytes / (tiling.resident_weights ? runs : 1) + chained_weights;
  const int64_t l2_bytes_per_cycle = std::min(cost::l2_share_bytes_per_cycle * gpu.sm_count / busy_sms,
                                              cost::l2_share_bytes_per_cycle * cost::most_l2_shares);
  const int64_t loading = (steps * tiling.image_rows * row_cost + weights) / l2_bytes_per_cycle;
  const int64_t finishing = tiling.rows() * (tiling.columns + tiling.chained_columns / run) /
                            (layer.staged_residual ? cost::results_per_cycle_with_residual : cost::results_per_cycle);

  // An SM is bound either by that work, which overlaps imperfectly, or by the latency that its teams cannot hide.
  const double work = std::cbrt(std::pow(multiplying, 3) + std::pow(loading, 3) + std::pow(finishing, 3));
  const int64_t latency = std::max({multiplying, loading, cost::step_latency_cycles * steps}) +
                          finishing / tiling.team_size + cost::tile_latency_cycles;
  const double by_work = static_cast<double>(runs) * work + static_cast<double>(latency) / cost::latency_over_exposed;
  const auto by_waits = static_cast<double>(ceil_div(runs, tiling.teams * tiling.blocks_per_sm) * latency);
  // A block with much shared memory starts late, since the previous kernel's blocks must leave the SM first.
  const double on_an_sm = static_cast<double>(run) * std::max(by_work, by_waits) +
                          static_cast<double>(tiling.shared_bytes) / cost::shared_bytes_per_cycle_of_delay;

  const int64_t result_columns = layer.columns() * (layer.staged_residual ? 2 : 1) + tiling.chained_columns;
  const int64_t row_bytes = layer.chunks * layer.chunk_bytes + result_columns * bytes_of(layer.stored);
  const int64_t pixels = layer.pool ? rows * layer.conv.epilogue.loops[0] / layer.pool->bands() : Size(rows);
  const auto moved = static_cast<double>(pixels * row_bytes);
  // A pool is charged its own launch too, so that the convolution alone is still tuned in full.
  const double launches = layer.pool ? 2 : 1;
  return launches * launch_cycles + std::hypot(on_an_sm, moved / cost::dram_bytes_per_cycle);
}

}  // namespace anybatch::cuda::wgmma
