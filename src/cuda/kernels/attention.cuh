// softmax(score(queries x keys)) x values on the tensor cores, with the scores never leaving the registers.
//
// A warp takes blocks of 16 queries through the keys, a tile at a time, with an online softmax: it rescales a row's
// accumulators when its scores grow. Every variant has the same tiles of keys, and so
// gives the same bits: on Hopper, wgmma and mma.sync round alike. With `keys_per_split`, a block takes only that many
// keys, and leaves its state for a later kernel to merge. generate/attention.cpp prints the operands and the constants,
// and includes `attend` for the tier.
#pragma once

/// The keys that a block attends to, and the queries that it does so for.
struct Work {
  Offset matrix;
  Rows keys, values;
  int start, end;
  int first_query, own_query, query_count;  ///< `own_query` is the warp's first.
  u32 memory;
  bool skips;  ///< Whether it passes over the tiles that the mask hides.

  INLINE KeyTile key_tile(int side) const { return {memory + side * (KeyTile::bytes + ValueTile::bytes)}; }
  INLINE ValueTile value_tile(int side) const { return {key_tile(side).start + KeyTile::bytes}; }

  INLINE int kind(const Frame& f, int query, int key) const {
    return skips ? tile_kind(f, matrix, min(query, query_count - 1) / mask_tile, key / mask_tile) : mixed_tile;
  }

  /// The first tile from `key` on that any of the block's queries sees.
  INLINE int next_tile(const Frame& f, int key) const {
    for (; skips && key < end; key += tile_keys) {
      bool is_hidden = true;
#pragma unroll
      for (int query = 0; query < tile_queries; query += mask_tile)
        is_hidden &= kind(f, first_query + query, key) == hidden_tile;
      if (!is_hidden) break;
    }
    return key;
  }

  INLINE void fetch(int key, int side) const {
    if (key >= end) return;
    key_tile(side).fetch(keys, key);
    value_tile(side).fetch(values, key);
  }
};

INLINE void await_tiles() {
  commit_copies();
  await_copies<0>();
  publish_tiles();
  __syncthreads();
}

/// The tile at `key` is in side 0 already.
INLINE void attend_to_all(const Frame& f, const Work& work, int key, QueryBlock (&blocks)[row_blocks],
                          const Queries& queries) {
  constexpr int queries_in_step = 16 * row_blocks * warps_in_step;
  const bool has_queries = work.own_query / queries_in_step * queries_in_step < work.query_count;
  const Offset row = work.own_query + threadIdx.x % 32 / 4;
  const auto turn_at = [&](int side, int count) {
    return Turn{work.key_tile(side), work.value_tile(side), work.matrix, row, work.query_count - 1, key, count};
  };
  // A tile's kind and mask are loaded a turn ahead, since a block with an SM to itself would wait for each in turn.
  int kind = mixed_tile;
  Mask mask[1] = {};
  const auto look_at = [&](int tile) {
    if (tile >= work.end) return;
    kind = work.kind(f, work.own_query, tile);
    if (kind == uniform_tile) load_masks(f, mask, work.matrix, op::min(row, work.query_count - 1), tile);
  };
  look_at(key);
  int side = 0;
#pragma unroll 1
  for (; key + tile_keys <= work.end; side ^= 1) {
    Turn turn = turn_at(side, tile_keys);
    turn.is_uniform = kind == uniform_tile;
    turn.mask[0] = mask[0];
    const bool is_seen = has_queries && kind != hidden_tile;
    const int next = work.next_tile(f, key + tile_keys);
    work.fetch(next, side ^ 1);
    look_at(next);
    if (is_seen) attend<true>(f, blocks, queries, turn);
    if (next < work.end) await_tiles();
    key = next;
  }
  if (has_queries && key < work.end && kind != hidden_tile)
    attend<false>(f, blocks, queries, turn_at(side, work.end - key));
}

extern "C" __global__ void __launch_bounds__(threads, blocks_per_sm) run(const Frame given) {
  const Frame& f = own_frame(given);
  extern __shared__ __align__(1024) char memory[];
  Offset matrix = block_number(f);
  const int all_keys = keys_of(f, 0).count, query_count = queries_of(f, 0).count;
  const int split = keys_per_split > 0 ? take_counter(matrix, ceil_div(all_keys, keys_per_split)) : 0;
  const int first_query = take_counter(matrix, ceil_div(query_count, tile_queries)) * tile_queries;
  Work work{matrix,
            keys_of(f, matrix),
            values_of(f, matrix),
            split * keys_per_split,
            keys_per_split > 0 ? min((split + 1) * keys_per_split, all_keys) : all_keys,
            first_query,
            first_query + 16 * row_blocks * warp_number(),
            query_count,
            static_cast<u32>(__cvta_generic_to_shared(memory)),
            has_tile_kinds};
  const QueryTile query_tile{work.key_tile(2).start};
  release_next_kernel();
  await_previous_kernel();
  query_tile.fetch(queries_of(f, matrix), first_query);

  // A row that is hidden everywhere gives the mean of all its values, so for such rows a second pass skips nothing.
  u32 rows_left = ~0U;
#pragma unroll 1
  while (true) {
    const int key = work.next_tile(f, work.start);
    work.fetch(key, 0);
    await_tiles();
    const Queries queries(query_tile);
    QueryBlock blocks[row_blocks];
    attend_to_all(f, work, key, blocks, queries);

    u32 hidden_rows = 0;
#pragma unroll
    for (int i = 0; i < 2 * row_blocks; ++i) {
      const Offset row = work.own_query + threadIdx.x % 32 / 4 + 8 * i;
      const bool is_left = row < query_count && (rows_left >> i & 1);
      const bool is_hidden = work.skips && !(blocks[i / 2].level[i % 2] > hidden_score / 2);
      hidden_rows |= u32{is_left && is_hidden} << i;
      if (keys_per_split > 0) {
        blocks[i / 2].store_state(f, matrix, row, i % 2, is_left, split);
      } else {
        blocks[i / 2].store(f, matrix, row, i % 2, is_left && !is_hidden);
      }
    }
    if (!has_tile_kinds || !__syncthreads_or(hidden_rows)) return;
    rows_left = hidden_rows;
    work.skips = false;
  }
}
