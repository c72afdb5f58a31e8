// Copies between strips and memory.
#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "interpreter/strip/ops.hpp"
#include "interpreter/strip/targets.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "interpreter/strip/vector_moves.cpp"
#include <hwy/foreach_target.h>

#include "interpreter/strip/vector_math-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace anybatch::HWY_NAMESPACE {
namespace {

using strip::Pitches;

/// Rows that are dense in `to`, and dense or all one element in `from`. A row's last vector overlaps the one before.
template <class D, class T>
HWY_INLINE void move_rows(D tag, T* to, int64_t to_pitch, const T* from, Pitches in, int64_t rows, int64_t columns) {
  constexpr int64_t width = hn::MaxLanes(D());
  for (int64_t r = 0; r < rows; ++r, to += to_pitch, from += in.row) {
    if (in.column == 0) {
      const auto v = hn::Set(tag, *from);
      for (int64_t c = 0; c < columns; c += width) hn::StoreU(v, tag, to + std::min(c, columns - width));
    } else {
      for (int64_t c = 0; c < columns - width; c += width) hn::StoreU(hn::LoadU(tag, from + c), tag, to + c);
      hn::StoreU(hn::LoadU(tag, from + columns - width), tag, to + columns - width);
    }
  }
}

/// Transposes a tile of `Columns` x 4 words. Each 128 bits of a vector hold a square of their own.
template <int Columns>
HWY_INLINE void transpose_tile(std::uint32_t* to, int64_t to_pitch, const std::uint32_t* from, int64_t from_pitch) {
#if HWY_TARGET == HWY_SCALAR
  for (int i = 0; i < 16; ++i) std::memcpy(to + i / 4 * to_pitch + i % 4, from + i % 4 * from_pitch + i / 4, 4);
#else
  constexpr hn::Full128<std::uint32_t> four;
  constexpr hn::FixedTag<std::uint32_t, Columns> tag;
  std::array<hn::Vec<decltype(tag)>, 4> v{};
  for (int i = 0; i < 4; ++i) {
    if constexpr (Columns == 4) {
      v[i] = hn::LoadU(four, from + i * from_pitch);
    } else {
      v[i] = hn::Combine(tag, hn::LoadU(four, from + (i + 4) * from_pitch), hn::LoadU(four, from + i * from_pitch));
    }
  }
  for (int round = 0; round < 2; ++round) {
    v = {hn::InterleaveLower(tag, v[0], v[2]), hn::InterleaveUpper(tag, v[0], v[2]),
         hn::InterleaveLower(tag, v[1], v[3]), hn::InterleaveUpper(tag, v[1], v[3])};
  }
  for (int i = 0; i < 4; ++i) hn::StoreU(v[i], tag, to + i * to_pitch);
#endif
}

/// Rows that are dense in `to`, and columns that are dense in `from`. The last tiles overlap those before.
template <int Columns = is_avx ? 8 : 4>
void transpose(std::uint32_t* to, int64_t row_pitch, const std::uint32_t* from, int64_t column_pitch, int64_t rows,
               int64_t columns) {
  if constexpr (Columns > 4) {
    if (columns < Columns) return transpose<4>(to, row_pitch, from, column_pitch, rows, columns);
  }
  const auto tile = [&](int64_t row, int64_t column) HWY_ATTR {
    const int64_t r = std::min(row, rows - 4);
    const int64_t c = std::min(column, columns - Columns);
    transpose_tile<Columns>(to + r * row_pitch + c, row_pitch, from + c * column_pitch + r, column_pitch);
  };
  // Lines that lie far apart may share a cache set, so each is finished before the next few are begun.
  if (column_pitch > row_pitch) {
    for (int64_t c = 0; c < columns; c += Columns) {
      for (int64_t r = 0; r < rows; r += 4) tile(r, c);
    }
  } else {
    for (int64_t r = 0; r < rows; r += 4) {
      for (int64_t c = 0; c < columns; c += Columns) tile(r, c);
    }
  }
}

/// With a fixed count, the compiler does it by shuffles.
template <int Times>
void repeat_each(std::uint32_t* HWY_RESTRICT to, const std::uint32_t* HWY_RESTRICT from, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    for (int copy = 0; copy < Times; ++copy) std::memcpy(to + i * Times + copy, from + i, sizeof *from);
  }
}

template <class T>
void move(void* target, Pitches out, const void* source, Pitches in, int64_t rows, int64_t columns) {
  T* to = static_cast<T*>(target);
  const T* from = static_cast<const T*>(source);
  if (out.row == out.column * columns && in.row == in.column * columns) columns *= std::exchange(rows, 1);
  if (out.column == 1 && (in.column == 0 || in.column == 1)) {
    constexpr hn::ScalableTag<T> wide;
    constexpr hn::CappedTag<T, 16 / sizeof(T)> narrow;
    if (std::cmp_greater_equal(columns, hn::Lanes(wide))) return move_rows(wide, to, out.row, from, in, rows, columns);
    if (std::cmp_greater_equal(columns, hn::Lanes(narrow))) {
      return move_rows(narrow, to, out.row, from, in, rows, columns);
    }
  }
  if constexpr (sizeof(T) == 4) {
    if (in.row == 1 && in.column == 0 && out.row == columns && out.column == 1 && (columns == 2 || columns == 3))
      return (columns == 2 ? repeat_each<2> : repeat_each<3>)(to, from, rows);
    if (std::min(rows, columns) >= 4) {
      if (out.column == 1 && in.row == 1) return transpose(to, out.row, from, in.column, rows, columns);
      if (out.row == 1 && in.column == 1) return transpose(to, out.column, from, in.row, columns, rows);
    }
  }
  if (rows > columns && columns < strip::unit) {
    std::swap(rows, columns);
    std::swap(out.row, out.column);
    std::swap(in.row, in.column);
  }
  for (int64_t r = 0; r < rows; ++r, to += out.row, from += in.row) {
#pragma GCC unroll 4
    for (int64_t c = 0; c < columns; ++c) std::memcpy(to + c * out.column, from + c * in.column, sizeof(T));
  }
}

template <class V>
HWY_INLINE V greater(V a, V b) {
  const V y = hn::Max(a, b);
  if constexpr (std::is_same_v<hn::TFromV<V>, float>) {
    // All bits set make a NaN.
    return hn::Or(y, hn::VecFromMask(hn::DFromV<V>(), hn::Or(hn::IsNaN(a), hn::IsNaN(b))));
  }
  return y;
}

/// Uses the widest vectors that a row fills. The last overlaps the one before, which is harmless for a maximum.
template <class T, std::size_t Width = hn::MaxLanes(hn::ScalableTag<T>())>
void keep_greater(void* target, Pitches out, const void* source, Pitches in, int64_t rows, int64_t columns) {
  constexpr int64_t width = Width;
  if constexpr (width > 1) {
    if (columns < width) return keep_greater<T, (Width + 3) / 4>(target, out, source, in, rows, columns);
  }
  constexpr hn::CappedTag<T, Width> tag;
  for (int64_t r = 0; r < rows; ++r) {
    T* to = static_cast<T*>(target) + r * out.row;
    const T* from = static_cast<const T*>(source) + r * in.row;
    const auto last = greater(hn::LoadU(tag, to + columns - width), hn::LoadU(tag, from + columns - width));
    for (int64_t c = 0; c < columns - width; c += width) {
      hn::StoreU(greater(hn::LoadU(tag, to + c), hn::LoadU(tag, from + c)), tag, to + c);
    }
    hn::StoreU(last, tag, to + columns - width);
  }
}

}  // namespace

strip::Move move_for(std::size_t element_size) {
  if (element_size <= 2) return element_size == 1 ? move<std::uint8_t> : move<std::uint16_t>;
  return element_size == 4 ? move<std::uint32_t> : move<std::uint64_t>;
}

strip::Move keep_greater_for(DType dtype) {
  if (is_byte(dtype)) return dtype == DType::u8 ? keep_greater<std::uint8_t> : keep_greater<std::int8_t>;
  return dtype == DType::f32 ? keep_greater<float> : nullptr;
}

}  // namespace anybatch::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace anybatch {

HWY_EXPORT(move_for);
HWY_EXPORT(keep_greater_for);

strip::Move strip::move_for(std::size_t element_size) { return HWY_DYNAMIC_DISPATCH(move_for)(element_size); }
strip::Move strip::keep_greater_for(DType dtype) { return HWY_DYNAMIC_DISPATCH(keep_greater_for)(dtype); }

}  // namespace anybatch
#endif
