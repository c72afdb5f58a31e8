// The main loop of the wgmma convolution: one producer thread fills a ring of shared-memory stages by TMA, and teams of
// consumer warpgroups drain it.
//
// Every variant accumulates along K in one order, with no split-K: 128-byte chunk of channels, then filter tap, then
// channel, 32 bytes a step. FP8 is promoted at fixed depths. That is why neither the tile nor the batch changes a bit.
#pragma once

#include "wgmma_epilogue.cuh"

/// Resident weights have a slot for each step, and others one for each stage.
INLINE u32 weights_of(const Shared& shared, int step, int stage) {
  return shared.weights(resident_weights ? step : stage);
}

/// Sets the bytes that a stage's barrier expects, and starts its weights' TMA loads. Resident weights are loaded only
/// with the block's first tile; the other teams' wait for their turn also covers them.
INLINE void begin_stage(const Maps& maps, const Shared& shared, u32 turn, int step, int stage) {
  const int tiles = resident_weights && turn > 0 ? 0 : step_taps;
  const u32 weights = weights_of(shared, step, stage);
  shared.filled()[stage].arrive_expecting(image_rows * chunk_bytes + tiles * weight_tile_bytes);
#pragma unroll 1
  for (int tap = 0; tap < tiles; ++tap) {
    maps.weights.load(weights + tap * weight_tile_bytes, (step * step_taps + tap) * chunk_channels,
                      Rows::first_column(Rows::tile(turn)), shared.filled()[stage]);
  }
}

INLINE void produce(const Maps& maps, const Shared& shared, const Rows& rows) {
  // Weights do not depend on the previous kernel, so their first stages are loaded while it still runs. But a block
  // with several tiles is on a full GPU and starts late, and there more weights would only delay its first pixels.
  int already_begun = rows.has_turn(1) ? 1 : min(steps, stages);
#pragma unroll 1
  for (int step = 0; step < already_begun; ++step) begin_stage(maps, shared, 0, step, step);
  await_previous_kernel();

  Ring ring{0, 1};
#pragma unroll 1
  for (u32 turn = 0; rows.has_turn(turn); ++turn) {
    const u32 tile = Rows::tile(turn), row = rows.first_row(tile);
    const int x = row % rows.width * stride_x - rows.extent.pad_left;
    const int y = row / rows.width % rows.height * stride_y - rows.extent.pad_top;
    const int image = row / (rows.width * rows.height);
    int channel = 0, tap_x = 0, tap_y = 0;
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ring.advance()) {
      const Barrier filled = shared.filled()[ring.stage];
      if (already_begun > 0) {
        --already_begun;
      } else {
        shared.drained()[ring.stage].wait(ring.parity);
        begin_stage(maps, shared, turn, step, ring.stage);
      }
      if (channel >= borrowed_start && channel < borrowed_end) {
        maps.borrowed.load_pixels(shared.image(ring.stage), channel - borrowed_start, x, y, image, 0, 0, filled);
      } else if (pointwise) {
        maps.image.load(shared.image(ring.stage), channel, row, filled);
      } else {
        maps.image.load_pixels(shared.image(ring.stage), channel, x, y, image, tap_x * dilation_x, tap_y * dilation_y,
                               filled);
      }
      if (!halo && ++tap_x < filter_width) continue;
      tap_x = 0;
      if (step_taps < taps && ++tap_y < filter_height) continue;
      tap_y = 0;
      channel += chunk_channels;
    }
  }
}

/// What a warp multiplies in one step.
struct Stage {
  u32 image;    ///< From its warpgroup's first row on.
  u64 weights;  ///< A matrix descriptor.
  int step;     ///< Since the accumulators were cleared.
  u32 row;      ///< The warp's first, along the whole of M.
};

#ifdef HAS_PROLOGUE
#include "wgmma_prologue.cuh"
#else
/// With a halo a stage holds its pixels once for several taps, each of which starts some rows further down.
INLINE void multiply_stage(const Frame&, const Rows&, Sums (&sums)[row_blocks], const Stage& stage) {
  const u64 image = matrix_descriptor<chunk_bytes>(stage.image);
  begin_multiplies();
#pragma unroll
  for (int tap = 0; tap < step_taps; ++tap) {
    const int shift = tap / filter_width * dilation_y * halo_pitch + tap % filter_width * dilation_x;
#pragma unroll
    for (int byte = 0; byte < chunk_bytes; byte += 32) {
#pragma unroll
      for (int block = 0; block < row_blocks; ++block) {
        multiply(sums[block], image + ((64 * block + shift) * chunk_bytes + byte) / 16,
                 stage.weights + (tap * weight_tile_bytes + byte) / 16, stage.step > 0 || tap > 0 || byte > 0);
      }
    }
  }
  commit_multiplies();
}
#endif

/// Accumulates a warpgroup's share of its block's tile number `turn`.
INLINE void multiply_tile(const Frame& f, const Shared& shared, const Rows& rows, int warp, u32 turn,
                          Sums (&sums)[row_blocks]) {
  const u32 team = turn % teams;
  Ring ring{turn * steps % stages, turn * steps / stages % 2};
  u32 stage_in_use = 0;
  if (teams > 1) shared.turn()[team].wait(turn / teams % 2 ^ (team == 0));
  const auto accumulate = [&](Sums(&into)[row_blocks], int first, int end) {
#pragma unroll 1
    for (int step = first; step < end; ++step, ring.advance()) {
      shared.filled()[ring.stage].wait(ring.parity);
      const u32 weights = weights_of(shared, step, ring.stage);
      multiply_stage(f, rows, into,
                     {shared.image(ring.stage) + Rows::warpgroup_row(warp) * chunk_bytes,
                      matrix_descriptor<chunk_bytes>(weights), step - first, rows.first_row(Rows::tile(turn), warp)});
      if (steps > 1) {
        await_multiplies<1>();
        if (step > first && is_leader()) shared.drained()[stage_in_use].arrive();
      }
      stage_in_use = ring.stage;
    }
    if (teams > 1 && end == steps && is_leader()) shared.turn()[team + 1 == teams ? 0 : team + 1].arrive();
    await_multiplies<0>();
    pin(into);
    if (is_leader()) shared.drained()[stage_in_use].arrive();
  };

  if constexpr (promotion_period == 0) {
    accumulate(sums, 0, steps);
  } else {
    constexpr int period = promotion_period / step_taps, count = tile_columns / 2;
    Sums partial[row_blocks];
#pragma unroll
    for (int i = 0; i < row_blocks * count; ++i) sums[i / count][i % count] = 0;
#pragma unroll 1
    for (int first = 0; first < steps; first += period) {
      accumulate(partial, first, min(first + period, steps));
#pragma unroll
      for (int i = 0; i < row_blocks * count; ++i) sums[i / count][i % count] += partial[i / count][i % count];
    }
  }
}
