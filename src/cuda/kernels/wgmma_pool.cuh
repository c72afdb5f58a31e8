// A pool or a mean of a tile's results, which the epilogue has left in shared memory. The generator prints its parts in
// the namespace `pool`.
#pragma once

#include "team.cuh"

INLINE void pool_tile(const Frame& f, const Shared& shared, const Rows& rows, u32 tile) {
  constexpr int packs = tile_columns / pool::lanes;
  const u32 first_row = rows.first_row(tile);
#pragma unroll 1
  for (int item = threadIdx.x % team_threads; item < bands_per_tile * pool::band_results * packs;
       item += team_threads) {
    const int own_column = item % packs * pool::lanes, column = Rows::first_column(tile) + own_column;
    const int place = item / packs % pool::band_results;
    const int band = rows.first_band(tile) + item / packs / pool::band_results;
    if (band >= f.batch * bands || column >= columns) continue;

    pool::Term partial[pool::lanes][pool::members];
#pragma unroll
    for (int i = 0; i < pool::lanes * pool::members; ++i) partial[i % pool::lanes][i / pool::lanes] = pool::identity(f);
#pragma unroll
    for (int term = 0; term < pool::terms; ++term) {
      const int pixel = pool::pixel_of(band, place, term);
      const auto results = load_pack<pool::lanes>(shared.result(rows.row(pixel) - first_row, own_column), pixel >= 0);
#pragma unroll
      for (int lane = 0; lane < pool::lanes; ++lane) {
        pool::Term& total = partial[lane][term % pool::members];
        total = pool::join(total, pool::term_of(f, band, place, column + lane, term, results[lane]));
      }
    }
    pool::Sum totals[pool::lanes];
#pragma unroll
    for (int lane = 0; lane < pool::lanes; ++lane)
      totals[lane] = join_as_team<pool::spacing>(partial[lane], [](auto a, auto b) { return pool::join(a, b); });
    OverflowWatch watch;
    pool::store_results(f, band, place, column, columns,
                        pool::epilogue<pool::lanes>(f, totals, band, place, column, columns), watch);
    pool::report_overflow(f, watch, band, place);
  }
}
