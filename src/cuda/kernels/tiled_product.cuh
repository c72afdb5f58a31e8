// Any convolution or matrix product on any GPU, on the CUDA cores or with mma.sync. generate/tiled_product.cpp prints
// the operands and the constants.
//
// A block of 256 threads takes one tile. Its operands pass through shared memory as 32-bit words (one f32, two f16 or
// four bytes), 16 words of depth at a time, and are summed in order of depth whatever the tile.
#pragma once

constexpr int threads = 256;
constexpr int step_words = 16;
constexpr int step_pieces = step_words / 4;
constexpr int step_elements = step_pieces * piece_elements;
/// With four spare words a row, eight rows fall on different banks.
using SharedRow = u32[step_words + 4];

/// Carries one operand's part of a tile from memory, through registers, to shared memory.
template <class Row, int rows, bool rows_are_neighbours>
struct Carrier {
  static constexpr int share = ceil_div(rows * step_pieces, threads);
  Row sources[share];
  Piece pieces[share];

  // Neighbouring threads take what are neighbours in memory.
  INLINE static int row(int i) {
    return rows_are_neighbours ? (threadIdx.x + i * threads) % rows : (threadIdx.x + i * threads) / step_pieces;
  }
  INLINE static int place(int i) {
    return rows_are_neighbours ? (threadIdx.x + i * threads) / rows : threadIdx.x % step_pieces;
  }
  INLINE static bool has_share() { return rows * step_pieces >= threads || threadIdx.x < rows * step_pieces; }

  INLINE void fetch(int first, int depth) {
#pragma unroll
    for (int i = 0; has_share() && i < share; ++i)
      pieces[i] = sources[i].piece(first + place(i) * piece_elements, depth);
  }

  INLINE void deliver(SharedRow* tile) const {
#pragma unroll
    for (int i = 0; has_share() && i < share; ++i) {
      Pack<u32, 4> words = bit_cast<Pack<u32, 4>>(pieces[i]);
#pragma unroll
      for (int j = 0; uses_tensor_cores && same<Element, f32> && j < 4; ++j) {
        // To the nearest TF32, where the tensor cores would truncate.
        if (isfinite(__uint_as_float(words[j]))) words[j] += 0x1000;
      }
      store_pack(&tile[row(i)][4 * place(i)], words);
    }
  }
};

/// Each thread holds every 16th row and column of the tile.
struct OnCudaCores {
  static constexpr int down = tile_rows / 16, across = tile_columns / 16, span = 1;
  Sum sums[down][across] = {};

  INLINE static int row(int i) { return threadIdx.x / 16 + 16 * i; }
  INLINE static int column(int j) { return threadIdx.x % 16 + 16 * j; }

  INLINE static void add_dot(u32 a, u32 b, f32& sum) {
    if constexpr (same<Element, f16>) {
      const auto x = bit_cast<Pack<f16, 2>>(a), y = bit_cast<Pack<f16, 2>>(b);
      sum = op::fma(widen(x[1]), widen(y[1]), op::fma(widen(x[0]), widen(y[0]), sum));
    } else {
      sum = op::fma(__uint_as_float(a), __uint_as_float(b), sum);
    }
  }

  INLINE static void add_dot(u32 a, u32 b, i32& sum) {
    if constexpr (same<Element, u8>) {
      asm("dp4a.u32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
    } else {
      asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
    }
  }

  INLINE void multiply(const SharedRow* a, const SharedRow* b) {
#pragma unroll
    for (int word = 0; word < step_words; word += 4) {
      Pack<u32, 4> columns[across];
#pragma unroll
      for (int j = 0; j < across; ++j) columns[j] = load_pack<4>(&b[column(j)][word]);
#pragma unroll
      for (int i = 0; i < down; ++i) {
        const Pack<u32, 4> words = load_pack<4>(&a[row(i)][word]);
#pragma unroll
        for (int k = 0; k < 4 * across; ++k)
          add_dot(words[k / across], columns[k % across][k / across], sums[i][k % across]);
      }
    }
  }
};

/// The warps lie 4 by 2 over the tile. mma.sync takes the same words of a 16 x 8 block whatever their type.
struct OnTensorCores {
  static constexpr int down = tile_rows / 32, across = tile_columns / 8, span = 2;
  Sum sums[down][across] = {};

  INLINE static int row(int i) { return threadIdx.x / 64 * (tile_rows / 4) + 8 * i + threadIdx.x % 32 / 4; }
  INLINE static int block_column(int j) { return threadIdx.x / 32 % 2 * (tile_columns / 2) + j / 2 * 8; }
  INLINE static int column(int j) { return block_column(j) + threadIdx.x % 4 * 2 + j % 2; }

#define MMA_16_ROWS(types, kind)                                                                   \
  asm("mma.sync.aligned." types " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : kind(upper[0]), kind(upper[1]), kind(lower[0]), kind(lower[1])                             \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
#define MMA_8_ROWS(types, sums, a, b) \
  asm("mma.sync.aligned." types " {%0, %1}, {%2}, {%3}, {%0, %1};" : "+r"(sums[0]), "+r"(sums[1]) : "r"(a), "r"(b))

  INLINE static void mma(const u32 (&a)[4], const u32 (&b)[2], f32* upper, f32* lower) {
    if constexpr (same<Element, f32>) {
      MMA_16_ROWS("m16n8k8.row.col.f32.tf32.tf32.f32", "+f");
    } else if constexpr (has_deep_mma) {
      MMA_16_ROWS("m16n8k16.row.col.f32.f16.f16.f32", "+f");
    } else {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
            : "+f"(upper[0]), "+f"(upper[1]), "+f"(lower[0]), "+f"(lower[1])
            : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(b[half]));
      }
    }
  }

  INLINE static void mma(const u32 (&a)[4], const u32 (&b)[2], i32* upper, i32* lower) {
    if constexpr (has_deep_mma && same<Element, u8>) {
      MMA_16_ROWS("m16n8k32.row.col.s32.u8.s8.s32", "+r");
    } else if constexpr (has_deep_mma) {
      MMA_16_ROWS("m16n8k32.row.col.s32.s8.s8.s32", "+r");
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        i32* const rows = i % 2 == 0 ? upper : lower;
        if constexpr (same<Element, u8>) {
          MMA_8_ROWS("m8n8k16.row.col.s32.u8.s8.s32", rows, a[i], b[i / 2]);
        } else {
          MMA_8_ROWS("m8n8k16.row.col.s32.s8.s8.s32", rows, a[i], b[i / 2]);
        }
      }
    }
  }
#undef MMA_16_ROWS
#undef MMA_8_ROWS

  INLINE void multiply(const SharedRow* a, const SharedRow* b) {
#pragma unroll
    for (int first = 0; first < step_words; first += 8) {
      const int word = first + threadIdx.x % 4;
#pragma unroll
      for (int i = 0; i < down; i += 2) {
        const u32 rows[4] = {a[row(i)][word], a[row(i + 1)][word], a[row(i)][word + 4], a[row(i + 1)][word + 4]};
#pragma unroll
        for (int j = 0; j < across; j += 2) {
          const SharedRow& source = b[block_column(j) + threadIdx.x % 32 / 4];
          const u32 columns[2] = {source[word], source[word + 4]};
          mma(rows, columns, &sums[i][j], &sums[i + 1][j]);
        }
      }
    }
  }
};

template <class Tile>
INLINE void compute_tile(const Frame& f) {
  __shared__ __align__(16) SharedRow a_tile[2][tile_rows], b_tile[2][tile_columns];
  const Sizes sizes = sizes_of(f);
  Offset matrix = blockIdx.x;
  const int first_column = take_counter(matrix, ceil_div(sizes.columns, tile_columns)) * tile_columns;
  const Offset first_row = take_counter(matrix, ceil_div(sizes.rows, tile_rows)) * tile_rows;

  // Rows and columns past the end repeat the last, and are not stored.
  Carrier<decltype(a_row(f, 0, 0)), tile_rows, a_rows_are_neighbours> a;
  Carrier<decltype(b_column(f, 0, 0)), tile_columns, b_columns_are_neighbours> b;
#pragma unroll
  for (int i = 0; i < a.share; ++i) a.sources[i] = a_row(f, matrix, op::min(first_row + a.row(i), sizes.rows - 1));
#pragma unroll
  for (int i = 0; i < b.share; ++i) b.sources[i] = b_column(f, matrix, min(first_column + b.row(i), sizes.columns - 1));
  release_next_kernel();
  await_previous_kernel();

  Tile tile;
  a.fetch(0, sizes.depth);
  b.fetch(0, sizes.depth);
#pragma unroll 1
  for (int first = 0, side = 0; first < sizes.depth; first += step_elements, side ^= 1) {
    a.deliver(a_tile[side]);
    b.deliver(b_tile[side]);
    __syncthreads();
    a.fetch(first + step_elements, sizes.depth);  // In flight while this step multiplies.
    b.fetch(first + step_elements, sizes.depth);
    tile.multiply(a_tile[side], b_tile[side]);
  }

#pragma unroll
  for (int i = 0; i < Tile::down; ++i) {
    const Offset row = first_row + Tile::row(i);
    if (row >= sizes.rows) continue;
    Result results[Tile::across / Tile::span][Tile::span];
#pragma unroll
    for (int j = 0; j < Tile::across; ++j) {
      const int column = min(first_column + Tile::column(j), sizes.columns - 1);
      results[j / Tile::span][j % Tile::span] = epilogue(f, tile.sums[i][j], matrix, row, column);
    }
#pragma unroll
    for (int j = 0; j < Tile::across; j += Tile::span) {
      store_results(f, matrix, row, first_column + Tile::column(j), sizes.columns,
                    narrow_pack<Stored>(results[j / Tile::span]));
    }
  }
}

extern "C" __global__ void __launch_bounds__(threads) run(const Frame f) {
  if constexpr (uses_tensor_cores) {
    compute_tile<OnTensorCores>(f);
  } else {
    compute_tile<OnCudaCores>(f);
  }
}
