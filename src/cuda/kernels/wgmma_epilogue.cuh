// The epilogue of the wgmma convolution. Each warp stores its own 16 rows, with no barrier between warps. It works in
// sub-tiles of 16 rows by `block_columns`, which the names here call blocks.

#include "wgmma_layout.cuh"

/// The adjacent columns that a thread holds. wgmma gives it two, which fill a word if results are 16-bit. For other
/// types the weights' rows are interleaved so that two such pairs lie side by side.
constexpr int span = sizeof(Stored) == 2 ? 2 : 4;
/// The four threads of a row hold a group of columns.
constexpr int group_columns = 4 * span;
constexpr int block_groups = block_columns / group_columns;
constexpr int blocks_across = tile_columns / block_columns;
constexpr int block_row_bytes = block_groups * 16;
constexpr int block_bytes = 16 * block_row_bytes;

using Sums = Sum[tile_columns / 2];
/// A sub-tile's results in registers, in the layout of wgmma's A operand.
using Block = Fragment[ceil_div(block_groups, 2)];

/// For a thread's upper and lower row of each 16, which may belong to two samples. The array is flat because NVRTC 12.9
/// does not run the member initializers of an array of arrays.
using RowWatches = OverflowWatch[2 * row_blocks];

/// Calls `fail(pixel)` for this thread's rows that overflowed. A row with no pixel mixes samples, and is skipped.
template <class Fail>
INLINE void report_rows(const RowWatches& watches, const Rows& rows, u32 first_row, Fail fail) {
  u32 overflowed = 0;
#pragma unroll
  for (int i = 0; i < 2 * row_blocks; ++i) overflowed |= u32{watches[i].has_overflowed()} << i;
  for_each_bit(overflowed, [&](int i) {
    const int pixel = rows.pixel(first_row + i / 2 * 64 + i % 2 * 8 + threadIdx.x % 32 / 4);
    if (pixel >= 0) fail(pixel);
  });
}

/// Copies the per-channel constants of this block's columns to shared memory, as [column / span][value][span].
INLINE void stage_channel_values(const Frame& f, const Shared& shared) {
  constexpr int count = fixed_columns ? tile_columns : column_tiles * tile_columns;
  const int first = fixed_columns ? Rows::first_column(blockIdx.x) : 0;
#pragma unroll 4
  for (int i = threadIdx.x; i < count; i += 32 * consumer_warps) {
#pragma unroll
    for (int value = 0; value < channel_value_count; ++value) {
      shared.channel_values()[(i / span * channel_value_count + value) * span + i % span] =
          channel_value(f, value, min(first + i, columns - 1));
    }
  }
  asm volatile("bar.sync 1, %0;" ::"n"(32 * consumer_warps) : "memory");
}

class WarpEpilogue {
 public:
  INLINE WarpEpilogue(const Frame& f, const Maps& maps, const Shared& shared, const Rows& rows, int warp)
      : f_(f),
        maps_(maps),
        shared_(shared),
        rows_(rows),
        lane_(threadIdx.x % 32),
        staging_(staging_offset + warp * staging_blocks * block_bytes),
        residual_loaded_(shared.residual_loaded()[warp]) {}

  /// Starts the residual's TMA load, into the staging buffers from which the result will be stored.
  INLINE void begin_tile(u32 row, u32 column) {
    row_ = row;
    column_ = column;
    if (!staged_residual) return;
    if (is_leader()) {
      await_stores<0>();
      residual_loaded_.arrive_expecting(row_blocks * blocks_across * block_bytes);
#pragma unroll
      for (int i = 0; i < row_blocks * blocks_across; ++i) {
        maps_.residual.load(shared_.address + staging_ + i * block_bytes, column + i % blocks_across * block_columns,
                            row + i / blocks_across * 64, residual_loaded_);
      }
    }
    __syncwarp();
  }

  /// Leaves staged results in `blocks` too.
  INLINE void finish_tile(const Sums (&sums)[row_blocks], u32 round, Block (&blocks)[row_blocks * blocks_across]) {
    if (staged_residual) residual_loaded_.wait(round % 2);
    RowWatches watches;
#pragma unroll
    for (int i = 0; i < row_blocks * blocks_across; ++i) {
      const int down = i / blocks_across;
      if constexpr (staged_result) {
        const u32 slot = staged_residual ? i : blocks_sent_++ % staging_blocks;
        send_block(sums[down], row_ + down * 64, i % blocks_across, staging_ + slot * block_bytes, blocks[i],
                   watches + 2 * down);
      } else {
        write_block(sums[down], down, i % blocks_across, watches + 2 * down);
      }
    }
    if (checks_overflow) report_rows(watches, rows_, row_, [&](int pixel) { fail_overflow_check(f_, 0, pixel); });
  }

  INLINE void finish_tile(const Sums (&sums)[row_blocks], u32 round) {
    Block blocks[row_blocks * blocks_across];
    finish_tile(sums, round, blocks);
  }

  /// Shared memory must outlive the stores that read it.
  INLINE void drain() const {
    if (staged_result && !halo && is_leader()) await_stores<0>();
  }

 private:
  INLINE int column_in_tile(int group) const { return group * group_columns + lane_ % 4 * span; }

  /// This thread's results in one group of columns, in its upper or (`half` = 1) its lower row.
  INLINE Pack<Stored, span> results(const Sums& sums, int group, int half, int pixel,
                                    Pack<Residual, span> residual) const {
    const int column = column_ + column_in_tile(group);
    const f32* staged =
        shared_.channel_values() + (fixed_columns ? column_in_tile(group) : column) * channel_value_count;
    Pack<f32, span> channel[channel_value_count + 1];
#pragma unroll
    for (int value = 0; value < channel_value_count; ++value) channel[value] = load_pack<span>(staged + value * span);
    Sum own[span];
#pragma unroll
    for (int i = 0; i < span; ++i) own[i] = sums[2 * span * group + i / 2 * 4 + 2 * half + i % 2];
    return epilogue<span>(f_, own, 0, max(pixel, 0), column, columns, channel, residual);
  }

  /// Stores through shared memory, so that whole rows of the sub-tile are written together.
  INLINE void send_block(const Sums& sums, u32 row, int block, u32 staging, Block& words,
                         OverflowWatch* watches) const {
    const auto fragment = [&](int i) {
      return shared_.address + staging +
             swizzled<block_row_bytes>(lane_ % 16 * block_row_bytes + lane_ / 16 * 16 + i * 32);
    };
#pragma unroll
    for (int i = 0; staged_residual && i < block_groups / 2; ++i) load_fragment(words[i], fragment(i));
#pragma unroll
    for (int i = 0; i < 2 * block_groups; ++i) {
      u32& word = words[i / 4][i % 4];
      const int pixel = rows_.pixel(row + i % 2 * 8 + lane_ / 4);
      const int group = block * block_groups + i / 2;
      const auto pack = results(sums, group, i % 2, pixel, bit_cast<Pack<Residual, span>>(staged_residual ? word : 0));
      // If the tiles divide N, every column exists, and a constant lets the compiler drop the test.
      watch_results(watches[i % 2], columns % tile_columns == 0 ? 0 : column_ + column_in_tile(group), columns, pack);
      word = bit_cast<u32>(pack);
    }
    if (!staged_residual) {
      if (!halo && is_leader()) await_stores<staging_blocks - 1>();
      __syncwarp();
    }
#pragma unroll
    for (int i = 0; i < block_groups / 2; ++i) store_fragment(words[i], fragment(i));

    const int column = column_ + block * block_columns;
    if (!halo) fence_for_tma();
    __syncwarp();
    if constexpr (halo) {
      copy_real_rows(row, column, staging);
    } else if (is_leader()) {
      maps_.result.store(shared_.address + staging, column, row);
    }
  }

  /// Uses ordinary stores, because TMA cannot skip the rows that fall in the halo's padding.
  INLINE void copy_real_rows(u32 first_row, int first_column, u32 staging) const {
#pragma unroll
    for (int pass = 0; pass < block_bytes / 512; ++pass) {
      const u32 offset = pass * 512 + lane_ * 16;
      const uint4 piece = *reinterpret_cast<const uint4*>(shared_.start + staging + swizzled<block_row_bytes>(offset));
      const int pixel = rows_.pixel(first_row + offset / block_row_bytes);
      const int column = first_column + offset % block_row_bytes / sizeof(Stored);
      if (pixel >= 0 && column < columns) *reinterpret_cast<uint4*>(result_address(f_, 0, pixel, column)) = piece;
    }
  }

  /// Stores straight from registers: for a pool, and for results of a wide type or without the 16-byte alignment that
  /// TMA needs.
  INLINE void write_block(const Sums& sums, int down, int block, OverflowWatch* watches) const {
    const u32 row = row_ + down * 64;
    const int pixels[2] = {rows_.pixel(row + lane_ / 4), rows_.pixel(row + 8 + lane_ / 4)};
    Pack<Stored, span> packs[2 * block_groups];  // All before any store, so that the epilogue's loads overlap.
#pragma unroll
    for (int i = 0; i < 2 * block_groups; ++i)
      packs[i] = results(sums, block * block_groups + i / 2, i % 2, pixels[i % 2], {});
#pragma unroll
    for (int i = 0; i < 2 * block_groups; ++i) {
      const int own_column = column_in_tile(block * block_groups + i / 2), column = column_ + own_column;
      if constexpr (pools) {
        const int warp = threadIdx.x / 32;
        const int own_row = Rows::warpgroup_row(warp) + warp % 4 * 16 + down * 64 + i % 2 * 8 + lane_ / 4;
        watch_results(watches[i % 2], column, columns, packs[i]);
        store_pack(shared_.result(own_row, own_column), packs[i]);
      } else if (pixels[i % 2] >= 0) {
        store_results(f_, 0, pixels[i % 2], column, columns, packs[i], watches[i % 2]);
      }
    }
  }

  const Frame& f_;
  const Maps& maps_;
  const Shared& shared_;
  const Rows& rows_;
  const int lane_;
  const u32 staging_;
  const Barrier residual_loaded_;
  u32 row_ = 0;
  u32 column_ = 0;
  u32 blocks_sent_ = 0;
};
