// Convolution as a matrix product on Hopper's tensor cores: rows are output pixels, columns are filters.
//
// A block stays on its SM and takes tile after tile. One producer thread has the copy engine fill a ring of stages;
// teams of warpgroups drain it, one team multiplying while another finishes its tile.
//
// Every variant sums in one order: 128-byte chunk of channels, then filter tap, then channel, 32 bytes a step. That is
// why neither the tile nor the batch changes a bit.
#pragma once

#include "wgmma_epilogue.cuh"

INLINE void produce(const Maps& maps, const Shared& shared, const Rows& rows) {
  constexpr int stage_bytes = image_rows * chunk_bytes + (resident_weights ? 0 : weight_tile_bytes);
  constexpr int early_steps = resident_weights ? 0 : steps < stages ? steps : stages;

  // Weights do not depend on the previous layer, so the first are fetched while it still runs.
  if (resident_weights) shared.weights_loaded().arrive_expecting(chunks * taps * weight_tile_bytes);
#pragma unroll 1
  for (int step = 0; step < (resident_weights ? chunks * taps : early_steps); ++step) {
    if (!resident_weights) shared.filled()[step].arrive_expecting(stage_bytes);
    maps.weights.load(shared.weights(step), step * chunk_channels, Rows::first_column(blockIdx.x),
                      resident_weights ? shared.weights_loaded() : shared.filled()[step]);
  }
  await_previous_kernel();

  Ring ring{0, 1};
  int already_begun = early_steps;
#pragma unroll 1
  for (u32 tile = blockIdx.x; tile < rows.tile_count(); tile += gridDim.x) {
    const u32 row = rows.first_row(tile);
    const int x = row % rows.width * stride_x - pad_left;
    const int y = row / rows.width % rows.height * stride_y - pad_top;
    const int image = row / (rows.width * rows.height);
    int channel = 0, tap_x = 0, tap_y = 0;
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ring.advance()) {
      const Barrier filled = shared.filled()[ring.stage];
      if (already_begun > 0) {
        --already_begun;
      } else {
        shared.drained()[ring.stage].wait(ring.parity);
        filled.arrive_expecting(stage_bytes);
        if (!resident_weights)
          maps.weights.load(shared.weights(ring.stage), step * chunk_channels, Rows::first_column(tile), filled);
      }
      if (pointwise) {
        maps.image.load(shared.image(ring.stage), channel, row, filled);
      } else {
        maps.image.load_pixels(shared.image(ring.stage), channel, x, y, image, tap_x * dilation_x, tap_y * dilation_y,
                               filled);
      }
      if (!halo && ++tap_x < filter_width) continue;
      tap_x = 0;
      if (!halo && ++tap_y < filter_height) continue;
      tap_y = 0;
      channel += chunk_channels;
    }
  }
}

/// With a halo a stage holds its pixels once for all taps, each of which starts some rows further down.
INLINE void multiply_stage(Sums (&sums)[row_blocks], u32 image, u32 weights, bool continues) {
  const u64 a = matrix_descriptor<chunk_bytes>(image);
  const u64 b = matrix_descriptor<chunk_bytes>(weights);
  begin_multiplies();
#pragma unroll
  for (int tap = 0; tap < (halo ? taps : 1); ++tap) {
    const int shift = tap / filter_width * dilation_y * halo_pitch + tap % filter_width * dilation_x;
#pragma unroll
    for (int byte = 0; byte < chunk_bytes; byte += 32) {
#pragma unroll
      for (int block = 0; block < row_blocks; ++block) {
        multiply(sums[block], a + ((64 * block + shift) * chunk_bytes + byte) / 16,
                 b + (tap * weight_tile_bytes + byte) / 16, continues || tap > 0 || byte > 0);
      }
    }
  }
  commit_multiplies();
}

INLINE void consume(const Frame& f, const Maps& maps, const Shared& shared, const Rows& rows, int warp) {
  const int team = warp / (4 * team_size);
  const int first_row = warp / 4 % team_size * row_blocks * 64;  // Of this warpgroup, within a tile.
  WarpEpilogue epilogue(f, maps, shared, rows, warp);
  stage_channel_values(f, shared);
  if (resident_weights) shared.weights_loaded().wait(0);
  await_previous_kernel();

  Sums sums[row_blocks];
  u32 round = 0;
#pragma unroll 1
  for (u32 tile = blockIdx.x + team * gridDim.x; tile < rows.tile_count(); tile += teams * gridDim.x, ++round) {
    epilogue.begin_tile(rows.first_row(tile) + first_row + warp % 4 * 16, Rows::first_column(tile));
    const u32 steps_before = (round * teams + team) * steps;
    Ring ring{steps_before % stages, steps_before / stages % 2};
    u32 stage_in_use = 0;
    if (teams > 1) shared.turn()[team].wait(round % 2 ^ (team == 0));
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ring.advance()) {
      shared.filled()[ring.stage].wait(ring.parity);
      const int weights = halo ? step * taps : resident_weights ? step : ring.stage;
      multiply_stage(sums, shared.image(ring.stage) + first_row * chunk_bytes, shared.weights(weights), step > 0);
      if (steps > 1) {
        await_multiplies<1>();
        if (step > 0 && is_leader()) shared.drained()[stage_in_use].arrive();
      }
      stage_in_use = ring.stage;
    }
    if (teams > 1 && is_leader()) shared.turn()[team + 1 == teams ? 0 : team + 1].arrive();
    await_multiplies<0>();
#pragma unroll
    for (int i = 0; i < row_blocks * tile_columns / 2; ++i) pin(sums[i / (tile_columns / 2)][i % (tile_columns / 2)]);
    if (is_leader()) shared.drained()[stage_in_use].arrive();
    epilogue.finish_tile(sums, round);
  }
  epilogue.drain();
}

extern "C" __global__ void __launch_bounds__(threads, blocks_per_sm)
    run(const __grid_constant__ Frame f, const __grid_constant__ Maps maps) {
  extern __shared__ __align__(1024) char memory[];
  const Shared shared{memory, static_cast<u32>(__cvta_generic_to_shared(memory))};
  const Rows rows(f);
  const int warp = __shfl_sync(~0U, threadIdx.x / 32, 0);  // By a shuffle, so that the compiler knows it is uniform.
  if (warp == 0) {
    shared.init_barriers(threadIdx.x);
  } else if (warp == 1 && is_leader()) {
    maps.weights.prefetch();
    maps.image.prefetch();
    if (staged_result && !halo) maps.result.prefetch();
    if (staged_residual) maps.residual.prefetch();
  }
  __syncthreads();
  release_next_kernel();

  if (warp >= consumer_warps) {
    if constexpr (consumer_registers > 0) give_up_registers<producer_registers>();
    if (warp == consumer_warps && is_leader()) produce(maps, shared, rows);
  } else {
    if constexpr (consumer_registers > 0) take_registers<consumer_registers>();
    consume(f, maps, shared, rows, warp);
  }
}
