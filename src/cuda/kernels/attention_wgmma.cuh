// Attention's two products by wgmma, with the weights in registers. While one warpgroup of an SM waits for its
// products, the others work on their softmax. The generator prints multiply_keys and multiply_values.
#pragma once

#include "attention_softmax.cuh"

constexpr int warps_in_step = 4;
static_assert(row_blocks == 1 && !holds_queries);

/// wgmma reads shared memory through the same proxy as TMA.
INLINE void publish_tiles() { fence_for_tma(); }

/// The descriptor of the warpgroup's rows, for one step. They must not be in registers: ptxas 12.9 and 13.0 may reuse
/// those of a wgmma's operand after it, even if the next turn of a loop reads them again.
INLINE u64 query_operand(const Queries& queries, int step) {
  const u32 first_row = queries.tile.address(0, queries.first_block / 4 * 8, 0);
  return matrix_descriptor<QueryTile::panel_row_bytes>(first_row) + QueryTile{}.address(0, 0, 32 * step) / 16;
}

template <bool is_whole>
INLINE void attend(const Frame& f, QueryBlock (&blocks)[row_blocks], const Queries& queries, const Turn& turn) {
  const u64 keys = matrix_descriptor<KeyTile::panel_row_bytes>(turn.keys.start);
  const u64 values = matrix_descriptor<ValueTile::panel_row_bytes>(turn.values.start, ValueTile::panel_bytes);
  Scores scores;
  begin_multiplies();
#pragma unroll
  for (int step = 0; step < depth_steps; ++step)
    multiply_keys(scores.all, query_operand(queries, step), keys + KeyTile{}.address(0, 0, 32 * step) / 16, step > 0);
  commit_multiplies();
  await_multiplies<0>();
  pin(scores.all);

  apply_mask<is_whole>(f, scores, turn, turn.row);
  blocks[0].template weigh<is_whole>(scores, turn.count);
  Fragment weights[key_steps];
#pragma unroll
  for (int key = 0; key < key_steps; ++key) round_weights(weights[key], scores, key);

  pin(weights);
  pin(blocks[0].sums.all);
  begin_multiplies();
#pragma unroll
  for (int key = 0; key < key_steps; ++key)
    multiply_values(blocks[0].sums.all, weights[key], values + ValueTile{}.address(0, 2 * key, 0) / 16, 1);
  commit_multiplies();
  await_multiplies<0>();
  pin(blocks[0].sums.all);
}
