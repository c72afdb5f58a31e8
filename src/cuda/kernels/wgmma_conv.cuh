// Convolution as an implicit GEMM on Hopper's tensor cores: M runs over output pixels, and N over filters.
//
// Blocks are persistent and warp-specialized. One team of consumer warpgroups multiplies while another runs its
// epilogue.
#pragma once

using namespace layer;

#ifdef HAS_POOL
#include "wgmma_pool.cuh"
#endif

INLINE void consume(const Frame& f, const Maps& maps, const Shared& shared, const Rows& rows, int warp) {
  WarpEpilogue epilogue(f, maps, shared, rows, warp);
  stage_channel_values(f, shared);
  await_previous_kernel();

  Sums sums[row_blocks];
#pragma unroll 1
  for (u32 turn = warp / (4 * team_size); rows.has_turn(turn); turn += teams) {
    const u32 tile = Rows::tile(turn);
    epilogue.begin_tile(rows.first_row(tile, warp), Rows::first_column(tile));
    multiply_tile(f, shared, rows, warp, turn, sums);
    if (pools) await_team();  // Its last tile may still be read.
    epilogue.finish_tile(sums, turn / teams);
#ifdef HAS_POOL
    await_team();
    pool_tile(f, shared, rows, tile);
#endif
  }
  epilogue.drain();
}

extern "C" __global__ void __launch_bounds__(threads, blocks_per_sm)
    run(const __grid_constant__ Frame f, const __grid_constant__ Maps maps) {
  extern __shared__ __align__(1024) char memory[];
  const Shared shared{memory, static_cast<u32>(__cvta_generic_to_shared(memory))};
  const Rows rows(f);
  const int warp = warp_number();
  if (warp == 0) {
    shared.init_barriers(threadIdx.x);
  } else if (warp == 1 && is_leader()) {
    maps.prefetch();
  }
  __syncthreads();
  release_next_kernel();

  if (warp >= consumer_warps) {
    give_up_registers<producer_registers>();
    if (warp == consumer_warps && is_leader()) produce(maps, shared, rows);
  } else {
    take_registers<consumer_registers>();
    consume(f, maps, shared, rows, warp);
  }
}
