// Follows each product's printed epilogue, which defines Stored, result_alignment and result_address.
#pragma once

/// Stores neighbouring results of one row, but none from column `end` on.
template <int n>
INLINE void store_results(const Frame& f, Offset matrix, Offset row, int column, int end,
                          const Pack<Stored, n>& results) {
  if constexpr (result_alignment % n == 0) {
    if (column < end) store_pack(result_address(f, matrix, row, column), results);
  } else {
#pragma unroll
    for (int i = 0; i < n; ++i) {
      if (column + i < end) *result_address(f, matrix, row, column + i) = results[i];
    }
  }
}
