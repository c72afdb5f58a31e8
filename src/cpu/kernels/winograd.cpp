#include <utility>

#include "cpu/kernels/kernels.hpp"
#include "eval/targets.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/kernels/winograd.cpp"
#include <hwy/foreach_target.h>

#include "cpu/kernels/vectors-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace anybatch::HWY_NAMESPACE {
namespace {

// The transforms along one axis, for the points 0, 1, -1 and infinity, and for these with 2 and -2 before the last.

template <std::size_t N>
using Line = std::array<Floats, N>;

HWY_INLINE Line<4> to_points(const Line<4>& d) { return {d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]}; }

HWY_INLINE Line<2> from_points(const Line<4>& m) { return {m[0] + m[1] + m[2], m[1] - m[2] - m[3]}; }

HWY_INLINE Floats plus(Floats a, float factor, Floats b) { return hn::MulAdd(splat(factor), b, a); }

HWY_INLINE Line<6> to_points(const Line<6>& d) {
  const Floats even_at_one = plus(d[4], -4, d[2]);
  const Floats odd_at_one = plus(d[3], -4, d[1]);
  const Floats even_at_two = d[4] - d[2];
  const Floats odd_at_two = d[3] - d[1];
  return {plus(even_at_two, 4, d[0] - d[2]), even_at_one + odd_at_one,          even_at_one - odd_at_one,
          plus(even_at_two, 2, odd_at_two),  plus(even_at_two, -2, odd_at_two), plus(d[5] - d[3], -4, odd_at_two)};
}

HWY_INLINE Line<4> from_points(const Line<6>& m) {
  const Floats even_at_one = m[1] + m[2];
  const Floats odd_at_one = m[1] - m[2];
  const Floats even_at_two = m[3] + m[4];
  const Floats odd_at_two = m[3] - m[4];
  return {m[0] + even_at_one + even_at_two, plus(odd_at_one, 2, odd_at_two), plus(even_at_one, 4, even_at_two),
          plus(odd_at_one, 8, odd_at_two) + m[5]};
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

template <std::size_t N>
HWY_FLATTEN void transform_input(const float* const* pixels, int64_t channels, float* points, int64_t point_pitch) {
  for (int64_t next = 0; next < channels; next += lanes) {
    const int64_t c = std::min(next, channels - lanes);
    along_both_axes<N>([](const Line<N>& line) HWY_ATTR { return to_points(line); },
                       [&](std::size_t y, std::size_t x) HWY_ATTR { return hn::LoadU(floats, pixels[y * N + x] + c); },
                       [&](std::size_t y, std::size_t x, Floats v)
                           HWY_ATTR { hn::StoreU(v, floats, points + (y * N + x) * point_pitch + c); });
  }
}

template <std::size_t N>
HWY_FLATTEN void transform_output(const float* points, int64_t point_pitch, int64_t channels, float* pixels,
                                  int64_t line_pitch) {
  for (int64_t c = 0; c < channels; c += lanes) {
    along_both_axes<N>([](const Line<N>& line) HWY_ATTR { return from_points(line); },
                       [&](std::size_t y, std::size_t x)
                           HWY_ATTR { return hn::LoadU(floats, points + (y * N + x) * point_pitch + c); },
                       [&](std::size_t y, std::size_t x, Floats v)
                           HWY_ATTR { hn::StoreU(v, floats, pixels + y * line_pitch + x * channels + c); });
  }
}

}  // namespace

cpu::WinogradKernels winograd_kernels(int side) {
  if (side == 2) return {transform_input<4>, transform_output<4>};
  return {transform_input<6>, transform_output<6>};
}

}  // namespace anybatch::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace anybatch {

HWY_EXPORT(winograd_kernels);

cpu::WinogradKernels cpu::winograd_kernels(int side) { return HWY_DYNAMIC_DISPATCH(winograd_kernels)(side); }

}  // namespace anybatch
#endif
