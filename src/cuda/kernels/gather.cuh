// Copies rows from anywhere on the GPU into one dense array, with a thread for each 16 bytes.
#pragma once

#include "base.cuh"

struct Rows {
  u8* to;
  i64 row_bytes, blocks_each;
  const u8* from[frame_words];
};

extern "C" __global__ void run(const Rows rows) {
  await_previous_kernel();
  const i64 row = blockIdx.x / rows.blocks_each;
  const i64 first = 16 * (blockIdx.x % rows.blocks_each * blockDim.x + threadIdx.x);
  const u8* const from = rows.from[row] + first;
  u8* const to = rows.to + row * rows.row_bytes + first;
  const i64 bytes = min(rows.row_bytes - first, i64{16});
  if (bytes == 16 && (bit_cast<u64>(from) | bit_cast<u64>(to)) % 16 == 0) return store_pack(to, load_pack<16>(from));
  for (i64 i = 0; i < bytes; ++i) to[i] = from[i];
}
