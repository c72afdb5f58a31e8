// Elementwise work on the way into a 1x1 convolution, such as the gate of a squeeze-and-excite block. The stage holds
// that work's operand, which passes through the registers. The generator prints the work as prologue::epilogue.
#pragma once

/// Applies the prologue to the adjacent channels in one word of a fragment.
INLINE u32 after_prologue(const Frame& f, u32 word, int pixel, int channel) {
  constexpr int count = 4 / sizeof(Element);
  const auto operand = bit_cast<Pack<prologue::Operand, count>>(word);
  prologue::Sum values[count];
#pragma unroll
  for (int i = 0; i < count; ++i) values[i] = widen(operand[i]);
  const u32 result = bit_cast<u32>(prologue::epilogue<count>(f, values, 0, pixel, channel, prologue::channels));
  return prologue::channels % chunk_channels == 0 || channel < prologue::channels ? result : 0;
}

INLINE void multiply_stage(const Frame& f, const Rows& rows, Sums (&sums)[row_blocks], const Stage& stage) {
  constexpr int across = chunk_bytes / 32;
  const int lane = threadIdx.x % 32;
  Fragment fragments[row_blocks * across];
  RowWatches watches;
#pragma unroll
  for (int i = 0; i < row_blocks * across; ++i) {
    const int row = i / across * 64 + threadIdx.x / 32 % 4 * 16 + lane % 16;
    load_fragment(fragments[i],
                  stage.image + swizzled<chunk_bytes>(row * chunk_bytes + i % across * 32 + lane / 16 * 16));
  }
#pragma unroll
  for (int i = 0; i < row_blocks * across; ++i) {
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      const int pixel = max(rows.pixel(stage.row + i / across * 64 + word % 2 * 8 + lane / 4), 0);
      const int byte = stage.step * chunk_bytes + i % across * 32 + word / 2 * 16 + lane % 4 * 4;
      fragments[i][word] = after_prologue(f, fragments[i][word], pixel, byte / sizeof(Element));
      if (prologue::checks_overflow)
        watches[i / across * 2 + word % 2].take(bit_cast<Pack<f16, 2>>(fragments[i][word]));
    }
  }
  pin(fragments);
  begin_multiplies();
#pragma unroll
  for (int i = 0; i < row_blocks * across; ++i)
    multiply(sums[i / across], fragments[i], stage.weights + i % across * 2, stage.step > 0 || i % across > 0);
  commit_multiplies();
  await_multiplies<0>();  // The next stage needs the fragments' registers.
  if (prologue::checks_overflow)
    report_rows(watches, rows, stage.row, [&](int pixel) { prologue::fail_overflow_check(f, 0, pixel); });
}
