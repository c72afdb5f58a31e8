// A convolution and the 1x1 one that reads its result, in one kernel, so that the result is stored but not read back.
//
// A block takes some rows through all of `layer`'s N. Each sub-tile of results, still in registers, is the A operand of
// one K step of `next`, whose ring holds only weights. So `next` accumulates in the order that it does unfused.
#pragma once

struct Maps {
  layer::Maps layer;
  next::Maps next;
};

INLINE void produce_next_weights(const next::Maps& maps, const next::Shared& shared, const layer::Rows& rows) {
  next::Ring ring{0, 1};
#pragma unroll 1
  for (u32 turn = 0; rows.has_turn(turn); turn += layer::column_tiles) {
#pragma unroll 1
    for (int step = 0; step < next::steps; ++step, ring.advance()) {
      const Barrier filled = shared.filled()[ring.stage];
      shared.drained()[ring.stage].wait(ring.parity);
      filled.arrive_expecting(next::weight_tile_bytes);
      maps.weights.load(shared.weights(ring.stage), step * next::chunk_channels, 0, filled);
    }
  }
}

INLINE void multiply_blocks(const next::Shared& shared, next::Ring& ring, layer::Block (&blocks)[layer::blocks_across],
                            bool continues, next::Sums& sums) {
  next::Ring used = ring;
  pin(blocks);
#pragma unroll
  for (int block = 0; block < layer::blocks_across; ++block, ring.advance()) {
    shared.filled()[ring.stage].wait(ring.parity);
    const u64 weights = matrix_descriptor<next::chunk_bytes>(shared.weights(ring.stage));
    begin_multiplies();
#pragma unroll
    for (int i = 0; i < next::chunk_bytes / 32; ++i)
      next::multiply(sums, blocks[block][i], weights + 2 * i, continues || block > 0 || i > 0);
    commit_multiplies();
  }
  await_multiplies<0>();
  pin(sums);
#pragma unroll
  for (int block = 0; block < layer::blocks_across; ++block, used.advance()) {
    if (is_leader()) shared.drained()[used.stage].arrive();
  }
}

INLINE void consume(const Frame& f, const Maps& maps, const layer::Shared& shared, const next::Shared& next_shared,
                    const layer::Rows& rows, int warp) {
  const next::Rows next_rows(f);
  layer::WarpEpilogue epilogue(f, maps.layer, shared, rows, warp);
  next::WarpEpilogue next_epilogue(f, maps.next, next_shared, next_rows, warp);
  layer::stage_channel_values(f, shared);
  next::stage_channel_values(f, next_shared);
  await_previous_kernel();

  next::Ring next_ring{0, 0};
#pragma unroll 1
  for (u32 turn = 0, round = 0; rows.has_turn(turn); ++round) {
    const u32 row = rows.first_row(layer::Rows::tile(turn), warp);
    next::Sums next_sums[1] = {};  // Never read, but the zeros tell the compiler that the registers were free.
    pin(next_sums);
    next_epilogue.begin_tile(row, 0);
#pragma unroll 1
    for (int column = 0; column < layer::columns; column += layer::tile_columns, ++turn) {
      layer::Sums sums[1] = {};
      layer::Block blocks[layer::blocks_across];
      pin(sums);
      epilogue.begin_tile(row, column);
      layer::multiply_tile(f, shared, rows, warp, turn, sums);
      epilogue.finish_tile(sums, turn, blocks);
      multiply_blocks(next_shared, next_ring, blocks, column > 0, next_sums[0]);
    }
    next_epilogue.finish_tile(next_sums, round);
  }
  epilogue.drain();
}

extern "C" __global__ void __launch_bounds__(layer::threads, layer::blocks_per_sm)
    run(const __grid_constant__ Frame f, const __grid_constant__ Maps maps) {
  extern __shared__ __align__(1024) char memory[];
  const layer::Shared shared{memory, static_cast<u32>(__cvta_generic_to_shared(memory))};
  const next::Shared next_shared{shared.start, shared.address};
  const layer::Rows rows(f);
  const int warp = warp_number();
  if (warp == 0) {
    shared.init_barriers(threadIdx.x);
    next_shared.init_barriers(threadIdx.x);
  } else if (warp == 1 && is_leader()) {
    maps.layer.prefetch();
    maps.next.prefetch();
  }
  __syncthreads();
  release_next_kernel();

  if (warp >= layer::consumer_warps) {
    give_up_registers<layer::producer_registers>();
    if (warp == layer::consumer_warps && is_leader()) layer::produce(maps.layer, shared, rows);
    if (warp == layer::consumer_warps + 1 && is_leader()) produce_next_weights(maps.next, next_shared, rows);
  } else {
    take_registers<layer::consumer_registers>();
    consume(f, maps, shared, next_shared, rows, warp);
  }
}
