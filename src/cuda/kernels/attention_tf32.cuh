// Attention's two products for f32 operands, by mma.sync in TF32.
//
// With `keeps_f32`, each operand is the sum of a high and a low TF32 number, and three products give all but the last
// bit or two of the f32 one. The tensor cores truncate as they add, which would bias a long sum, so each run of 32
// terms starts from zero and joins its accumulators by an ordinary addition. The first values of a tile have a third
// part, so that a lone token, whose plan has no softmax, gives what it does when it is padded.
#pragma once

#include "attention_softmax.cuh"

constexpr int warps_in_step = 1;
constexpr int steps_of_a_run = 4;

INLINE void publish_tiles() {}

struct Parts {
  u32 high[4], low[4];

  Parts() = default;
  INLINE explicit Parts(const Fragment& words) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (keeps_f32) {
        high[i] = (words[i] + 0x1000) & 0xFFFFE000;  // This may lose a NaN, which the low part then keeps.
        low[i] = __float_as_uint(__uint_as_float(words[i]) - __uint_as_float(high[i]));
      } else if constexpr (__CUDA_ARCH__ >= 900) {
        asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(high[i]) : "f"(__uint_as_float(words[i])));
      } else {
        asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(high[i]) : "f"(__uint_as_float(words[i])));
      }
    }
  }
};

INLINE void multiply_tf32(f32* sums, const u32* a, const u32* b) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

/// A few steps of K for 16 rows by `n` times 16 columns, on their way into the accumulators that start at `sums`.
template <int n>
struct Products {
  f32 large[8 * n], small[8 * n];

  INLINE void begin(const f32* sums) {
#pragma unroll
    for (int i = 0; i < 8 * n; ++i) large[i] = keeps_f32 ? 0 : sums[i], small[i] = 0;
  }

  INLINE void add(const Parts& a, const Parts& b, int step) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int first = 8 * step + 4 * half;
      if (keeps_f32) multiply_tf32(small + first, a.low, b.high + 2 * half);
      multiply_tf32(large + first, a.high, b.high + 2 * half);
      if (keeps_f32) multiply_tf32(small + first, a.high, b.low + 2 * half);
    }
  }

  /// What the tensor cores drop from the low parts of `b`.
  INLINE void add_last_bits(const Parts& a, const Parts& b) {
    u32 rest[4];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      rest[i] = __float_as_uint(__uint_as_float(b.low[i]) - __uint_as_float(b.low[i] & 0xFFFFE000));
    multiply_tf32(small, a.high, rest);
    multiply_tf32(small + 4, a.high, rest + 2);
  }

  INLINE void end(f32* sums) const {
#pragma unroll
    for (int i = 0; i < 8 * n; ++i) sums[i] = keeps_f32 ? sums[i] + (large[i] + small[i]) : large[i];
  }
};

// A thread has the weights of keys 2t and 2t + 1 of each 8, where the A operand wants t and t + 4. Any order of K will
// do, so these two take the keys in the order of the accumulators.
INLINE Parts weights_of(const Scores& weights, int key_block) {
  const auto word = [&](int i) { return __float_as_uint(weights.all[4 * key_block + i]); };
  return Parts({word(0), word(2), word(1), word(3)});
}

INLINE Parts load_values(ValueTile values, int key_block, int width_step) {
  const u32 lane = threadIdx.x % 32;
  Fragment words;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const u32 address = values.address(lane % 4 * 2 + i % 2, key_block, 64 * width_step + i / 2 * 32 + lane / 4 * 4);
    asm volatile("ld.shared.b32 %0, [%1];" : "=r"(words[i]) : "r"(address) : "memory");
  }
  return Parts(words);
}

INLINE void multiply_keys(Scores (&scores)[row_blocks], const Queries& queries, KeyTile keys) {
#pragma unroll 1
  for (int first = 0; first < depth_steps; first += steps_of_a_run) {
    Products<key_steps> products[row_blocks];
#pragma unroll
    for (int i = 0; i < row_blocks; ++i) products[i].begin(scores[i].all);
#pragma unroll
    for (int step = first; step < first + steps_of_a_run; ++step) {
      if (depth_steps % steps_of_a_run != 0 && step >= depth_steps) continue;
      Fragment words;
      Parts rows[row_blocks];
#pragma unroll
      for (int i = 0; i < row_blocks; ++i) {
        queries.get(words, i, step);
        rows[i] = Parts(words);
      }
#pragma unroll
      for (int key = 0; key < key_steps; ++key) {
        load_keys(words, keys, key, step);
#pragma unroll
        for (int i = 0; i < row_blocks; ++i) products[i].add(rows[i], Parts(words), key);
      }
    }
#pragma unroll
    for (int i = 0; i < row_blocks; ++i) products[i].end(scores[i].all);
  }
}

INLINE void multiply_values(QueryBlock (&blocks)[row_blocks], const Scores (&weights)[row_blocks], ValueTile values) {
#pragma unroll
  for (int step = 0; step < width_steps; ++step) {
    Products<1> products[row_blocks];
#pragma unroll
    for (int i = 0; i < row_blocks; ++i) products[i].begin(blocks[i].sums.all + 8 * step);
#pragma unroll
    for (int key_block = 0; key_block < tile_keys / 8; ++key_block) {
      const Parts columns = load_values(values, key_block, step);
#pragma unroll
      for (int i = 0; i < row_blocks; ++i) {
        const Parts rows = weights_of(weights[i], key_block);
        products[i].add(rows, columns, 0);
        if (keeps_f32 && key_block == 0) products[i].add_last_bits(rows, columns);
      }
    }
#pragma unroll
    for (int i = 0; i < row_blocks; ++i) products[i].end(blocks[i].sums.all + 8 * step);
  }
}

template <bool is_whole>
INLINE void attend(const Frame& f, QueryBlock (&blocks)[row_blocks], const Queries& queries, const Turn& turn) {
  Scores scores[row_blocks] = {};
  multiply_keys(scores, queries, turn.keys);
#pragma unroll
  for (int i = 0; i < row_blocks; ++i) {
    apply_mask<is_whole>(f, scores[i], turn, turn.row + 16 * i);
    blocks[i].template weigh<is_whole>(scores[i], turn.count);
  }
  multiply_values(blocks, scores, turn.values);
}
