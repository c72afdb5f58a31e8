// The loads, stores and overflow checks around a GEMM's printed epilogue. The generator has defined Stored,
// result_alignment and checks_overflow. Included once for each epilogue of a kernel, in that epilogue's namespace.

INLINE Stored* result_address(const Frame& f, Offset matrix, Offset row, int column);
INLINE void fail_overflow_check(const Frame& f, Offset matrix, Offset row);

/// Checks adjacent results of one row for overflow. Columns from `end` on are skipped, as they differ between tilings.
template <int n>
INLINE void watch_results(OverflowWatch& watch, int column, int end, const Pack<Stored, n>& results) {
  if constexpr (checks_overflow) watch.take(results, column >= end ? 0 : result_alignment % n == 0 ? n : end - column);
}

/// Called after a watch's last result. All its results must belong to one sample.
INLINE void report_overflow(const Frame& f, const OverflowWatch& watch, Offset matrix, Offset row) {
  if (watch.has_overflowed()) fail_overflow_check(f, matrix, row);
}

/// An operand of the epilogue for n neighbouring columns, of which those up to lane `last` exist.
template <int n, int alignment, class T>
INLINE Pack<T, n> load_lanes(const T* from, int last) {
  if constexpr (alignment % n == 0) {
    return load_pack<n>(from);
  } else {
    Pack<T, n> pack;
#pragma unroll
    for (int i = 0; i < n; ++i) pack[i] = from[min(i, last)];
    return pack;
  }
}

/// Stores neighbouring results of one row, but none from column `end` on.
template <int n>
INLINE void store_results(const Frame& f, Offset matrix, Offset row, int column, int end,
                          const Pack<Stored, n>& results, OverflowWatch& watch) {
  watch_results(watch, column, end, results);
  if constexpr (result_alignment % n == 0) {
    if (column < end) store_pack(result_address(f, matrix, row, column), results);
  } else {
#pragma unroll
    for (int i = 0; i < n; ++i) {
      if (column + i < end) *result_address(f, matrix, row, column + i) = results[i];
    }
  }
}
