// The last kernel of a plan that has checks. It tells the host which samples failed one, and clears their words.
//
// If the host waits, it reads a word for each sample and runs those again. If it does not, the sample's floats become
// NaN, and one word is left for a later call to find. generate/report.cpp prints `spoil_outputs`.
#pragma once

struct Report {
  Frame frame;
  u32* words;  ///< On the host.
  u64 is_awaited;
};

/// A warp fills one sample's part of an output. All bits set is a NaN in each type of float.
template <class T>
INLINE void fill_with_nan(T* row, Offset count) {
  const auto nan = bit_cast<Pack<T, 8 / sizeof(T)>>(~u64{0})[0];
  for (Offset i = threadIdx.x % 32; i < count; i += 32) row[i] = nan;
}

INLINE void spoil_outputs(const Frame& f, Offset sample);

extern "C" __global__ void __launch_bounds__(threads) run(const Report report) {
  const Frame& f = report.frame;
  const Offset sample = Offset{1} * blockIdx.x * threads + threadIdx.x;
  u32* const word = global<u32>(f.failed_checks) + sample;
  await_previous_kernel();
  const u32 failure = sample < f.batch ? *word : 0;
  if (failure != 0) {
    *word = 0;
    report.words[report.is_awaited ? sample : 0] = failure;
  }
  if (report.is_awaited) return;
  for (u32 lanes = __ballot_sync(~0U, failure != 0); lanes != 0; lanes &= lanes - 1)
    spoil_outputs(f, sample / 32 * 32 + __ffs(lanes) - 1);
}
