// The tiled GEMM's main loop on Hopper, for operands that TMA cannot bring: computed matrices, groups and codes. Each
// warpgroup multiplies 64 rows by all the tile's columns, straight from the stage. The generator prints `multiply`.
#pragma once

static_assert(warp_rows == 16 && warps_across == 1);

/// Of 32 bytes of K, for the rows of an operand from number `top` on.
template <bool is_transposed, int rows, int first_row>
INLINE u64 descriptor_of(u32 stage, int top, int byte) {
  using Panels = Transposed<rows, first_row>;
  if constexpr (is_transposed) {
    return matrix_descriptor<Panels::panel_row_bytes>(stage + Panels::offset(top, byte / 2), Panels::panel_bytes);
  } else {
    return matrix_descriptor<step_bytes>(stage + (first_row + top) * step_bytes) + byte / 16;
  }
}

/// The next stage is fetched, and its codes are widened, while the tensor cores work.
template <class A, class B>
INLINE void multiply_by_warpgroups(Sums& sums, Ring ring, A& a, B& b, int depth) {
  const int top = warp_number() / 4 * 64;
  Sum accumulators[2 * across] = {};
  prime_ring(ring.start, a, b, depth);
#pragma unroll 1
  for (int first = 0; first < depth; first += step_elements, ring.advance()) {
    await_copies<stages - 2>();
    fence_for_tma();  // wgmma reads shared memory through the same proxy.
    __syncthreads();
    const u32 stage = __cvta_generic_to_shared(ring.start + ring.full);
    pin(accumulators);
    begin_multiplies();
#pragma unroll
    for (int byte = 0; byte < step_bytes; byte += 32) {
      multiply(accumulators, descriptor_of<a_is_transposed, tile_rows, 0>(stage, top, byte),
               descriptor_of<b_is_transposed, tile_columns, tile_rows>(stage, 0, byte), 1);
    }
    commit_multiplies();
    if (const int ahead = first + (stages - 1) * step_elements; ahead < depth) {
      a.fetch(ring.start + ring.empty, ahead, depth);
      b.fetch(ring.start + ring.empty, ahead, depth);
      a.deliver(ring.start + ring.empty);
      b.deliver(ring.start + ring.empty);
    }
    commit_copies();
    await_multiplies<0>();
    pin(accumulators);
  }
#pragma unroll
  for (int i = 0; i < 2 * across; ++i) sums[i / 2 % 2][i / 4 * 2 + i % 2] = accumulators[i];
}
