#include <bit>
#include <utility>

#include "cpu/kernels/kernels.hpp"
#include "interpreter/strip/targets.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/kernels/winograd.cpp"
#include <hwy/foreach_target.h>

#include "cpu/kernels/vectors-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace anybatch::HWY_NAMESPACE {
namespace {

/// a + Factor * b, for a factor that is a power of two or the negative of one.
template <int Factor, class V>
HWY_INLINE V plus(V a, V b) {
  if constexpr (std::is_same_v<V, Floats>) {
    return hn::MulAdd(splat(float{Factor}), b, a);
  } else {
    const V multiple = hn::ShiftLeft<std::countr_zero(static_cast<unsigned>(Factor))>(b);
    return Factor > 0 ? a + multiple : a - multiple;
  }
}

// The transforms along one axis, for the points 0, 1, -1 and infinity, and for these with 2 and -2 before the last.

template <class V>
HWY_INLINE std::array<V, 4> to_points(const std::array<V, 4>& d) {
  return {d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]};
}

template <class V>
HWY_INLINE std::array<V, 2> from_points(const std::array<V, 4>& m) {
  return {m[0] + m[1] + m[2], m[1] - m[2] - m[3]};
}

template <class V>
HWY_INLINE std::array<V, 6> to_points(const std::array<V, 6>& d) {
  const V even_at_one = plus<-4>(d[4], d[2]);
  const V odd_at_one = plus<-4>(d[3], d[1]);
  const V even_at_two = d[4] - d[2];
  const V odd_at_two = d[3] - d[1];
  return {plus<4>(even_at_two, d[0] - d[2]), even_at_one + odd_at_one,          even_at_one - odd_at_one,
          plus<2>(even_at_two, odd_at_two),  plus<-2>(even_at_two, odd_at_two), plus<-4>(d[5] - d[3], odd_at_two)};
}

/// The last point is a quarter of the usual one, so that its integer filters fit in 16 bits.
template <class V>
HWY_INLINE std::array<V, 4> from_points(const std::array<V, 6>& m) {
  const V even_at_one = m[1] + m[2];
  const V odd_at_one = m[1] - m[2];
  const V even_at_two = m[3] + m[4];
  const V odd_at_two = m[3] - m[4];
  return {m[0] + even_at_one + even_at_two, plus<2>(odd_at_one, odd_at_two), plus<4>(even_at_one, even_at_two),
          plus<4>(plus<8>(odd_at_one, odd_at_two), m[5])};
}

/// Integer filters are scaled by 2 or 24 along each axis to keep them integers, and this undoes that. The accumulators
/// may have wrapped around, so they are divided by 9 with its inverse modulo 2^32. Only the shift loses bits.
template <std::size_t N>
HWY_INLINE Ints unscaled(Ints sum) {
  constexpr auto inverse_of_nine = static_cast<std::int32_t>(0x38E38E39);
  return N == 4 ? hn::ShiftRight<2>(sum) : hn::ShiftRight<6>(sum * splat(inverse_of_nine));
}

template <std::size_t N>
HWY_INLINE Floats unscaled(Floats sum) {
  return sum;
}

template <class F, std::size_t... I>
HWY_INLINE auto tabulate(F f, std::index_sequence<I...>) {
  return std::array{f(I)...};
}

/// {f(0), ..., f(N - 1)}.
template <std::size_t N, class F>
HWY_INLINE auto tabulate(F f) {
  return tabulate(f, std::make_index_sequence<N>{});
}

/// Applies `transform` to each line of the N x N vectors `read(y, x)`, then to each column, and calls `write(y, x, v)`.
template <std::size_t N, class Transform, class Read, class Write>
HWY_INLINE void along_both_axes(Transform transform, Read read, Write write) {
  const auto lines = tabulate<N>([&](std::size_t y) HWY_ATTR {
    return transform(tabulate<N>([&](std::size_t x) HWY_ATTR { return read(y, x); }));
  });
  constexpr std::size_t columns = std::tuple_size_v<typename decltype(lines)::value_type>;
#pragma GCC unroll 6
  for (std::size_t x = 0; x < columns; ++x) {
    const auto column = transform(tabulate<N>([&](std::size_t y) HWY_ATTR { return lines[y][x]; }));
    for (std::size_t y = 0; y < column.size(); ++y) write(y, x, column[y]);
  }
}

template <class T, std::size_t N>
HWY_FLATTEN void transform_input(const std::byte* const* pixels, int64_t channels, std::byte* points,
                                 int64_t point_pitch) {
  using Point = std::conditional_t<std::is_same_v<T, float>, float, std::int16_t>;
  for (int64_t next = 0; next < channels; next += lanes) {
    const int64_t c = std::min(next, channels - lanes);
    const auto read = [&](std::size_t y, std::size_t x) HWY_ATTR {
      const auto stored = hn::LoadU(Tag<T>(), reinterpret_cast<const T*>(pixels[y * N + x]) + c);
      if constexpr (std::is_same_v<T, Point>) {
        return stored;
      } else {
        return hn::PromoteTo(Tag<Point>(), stored);
      }
    };
    const auto write = [&](std::size_t y, std::size_t x, Vector<Point> v) HWY_ATTR {
      hn::StoreU(v, Tag<Point>(), reinterpret_cast<Point*>(points + (y * N + x) * point_pitch) + c);
    };
    along_both_axes<N>([](const auto& line) HWY_ATTR { return to_points(line); }, read, write);
  }
}

template <class Sum, std::size_t N>
HWY_FLATTEN void transform_output(const std::byte* sums, int64_t point_pitch, int64_t channels, std::byte* pixels,
                                  int64_t line_pitch) {
  for (int64_t c = 0; c < channels; c += lanes) {
    const auto read = [&](std::size_t y, std::size_t x) HWY_ATTR {
      return hn::LoadU(Tag<Sum>(), reinterpret_cast<const Sum*>(sums + (y * N + x) * point_pitch) + c);
    };
    const auto write = [&](std::size_t y, std::size_t x, Vector<Sum> v) HWY_ATTR {
      hn::StoreU(unscaled<N>(v), Tag<Sum>(), reinterpret_cast<Sum*>(pixels + y * line_pitch) + x * channels + c);
    };
    along_both_axes<N>([](const auto& line) HWY_ATTR { return from_points(line); }, read, write);
  }
}

HWY_INLINE Floats weighted(const std::array<float, 3>& by, Floats a, Floats b, Floats c) {
  return hn::MulAdd(splat(by[2]), c, hn::MulAdd(splat(by[1]), b, splat(by[0]) * a));
}

HWY_FLATTEN void transform_filters(const float* filters, int64_t count, std::span<const std::array<float, 3>> matrix,
                                   int64_t line, std::byte* points, int64_t point_pitch) {
  const std::array<float, 3> down = matrix[line];
  for (int64_t i = 0; i < count; i += lanes) {
    const auto tap = [&](int64_t number) HWY_ATTR { return hn::LoadU(floats, filters + number * count + i); };
    const auto column = [&](int64_t x) HWY_ATTR { return weighted(down, tap(x), tap(3 + x), tap(6 + x)); };
    const auto [left, middle, right] = tabulate<3>(column);
    std::byte* to = points;
    for (const std::array<float, 3>& across : matrix) {
      hn::StoreU(weighted(across, left, middle, right), floats, reinterpret_cast<float*>(to) + i);
      to += point_pitch;
    }
  }
}

template <std::size_t N>
cpu::WinogradKernels kernels_for(DType input) {
  if (input == DType::f32) return {transform_input<float, N>, transform_output<float, N>, transform_filters};
  return {input == DType::u8 ? transform_input<std::uint8_t, N> : transform_input<std::int8_t, N>,
          transform_output<std::int32_t, N>};
}

}  // namespace

cpu::WinogradKernels winograd_kernels(DType input, int side) {
  return side == 2 ? kernels_for<4>(input) : kernels_for<6>(input);
}

}  // namespace anybatch::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace anybatch {

HWY_EXPORT(winograd_kernels);

cpu::WinogradKernels cpu::winograd_kernels(DType input, int side) {
  return HWY_DYNAMIC_DISPATCH(winograd_kernels)(input, side);
}

}  // namespace anybatch
#endif
