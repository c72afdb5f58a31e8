// Attention's two products of 16-bit operands by mma.sync, in which each warp works alone.
#pragma once

#include "attention_softmax.cuh"

constexpr int warps_in_step = 1;

INLINE void publish_tiles() {}

/// 16 rows by the 16 columns whose accumulators start at `sums`.
INLINE void multiply(f32* sums, const Fragment& a, const Fragment& b) {
  multiply_16x8<Element>(sums, a, b[0], b[1]);
  multiply_16x8<Element>(sums + 4, a, b[2], b[3]);
}

template <bool is_whole>
INLINE void attend(const Frame& f, QueryBlock (&blocks)[row_blocks], const Queries& queries, const Turn& turn) {
  Scores scores[row_blocks] = {};
#pragma unroll
  for (int step = 0; step < depth_steps; ++step) {
    Fragment rows[row_blocks];
#pragma unroll
    for (int i = 0; i < row_blocks; ++i) queries.get(rows[i], i, step);
#pragma unroll
    for (int key = 0; key < key_steps; ++key) {
      if (!is_whole && 16 * key >= turn.count) continue;
      Fragment keys;
      load_keys(keys, turn.keys, key, step);
#pragma unroll
      for (int i = 0; i < row_blocks; ++i) multiply(scores[i].all + 8 * key, rows[i], keys);
    }
  }
#pragma unroll
  for (int i = 0; i < row_blocks; ++i) {
    apply_mask<is_whole>(f, scores[i], turn, turn.row + 16 * i);
    blocks[i].template weigh<is_whole>(scores[i], turn.count);
  }
#pragma unroll
  for (int key = 0; key < key_steps; ++key) {
    if (!is_whole && 16 * key >= turn.count) continue;
    Fragment weights[row_blocks];
#pragma unroll
    for (int i = 0; i < row_blocks; ++i) round_weights(weights[i], scores[i], key);
#pragma unroll
    for (int step = 0; step < width_steps; ++step) {
      Fragment values;
      turn.values.load_square<true>(values, key, step);
#pragma unroll
      for (int i = 0; i < row_blocks; ++i) multiply(blocks[i].sums.all + 8 * step, weights[i], values);
    }
  }
}
