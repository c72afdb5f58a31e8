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

template <std::size_t N>
void transform_input(const float* const* pixels, int64_t channels, float* points, int64_t point_pitch) {
  for (int64_t next = 0; next < channels; next += lanes) {
    const int64_t c = std::min(next, channels - lanes);
    std::array<Line<N>, N> lines{};
#pragma GCC unroll 6
    for (std::size_t y = 0; y < N; ++y) {
      for (std::size_t x = 0; x < N; ++x) lines[y][x] = hn::LoadU(floats, pixels[y * N + x] + c);
      lines[y] = to_points(lines[y]);
    }
    for (std::size_t x = 0; x < N; ++x) {
      Line<N> column{};
      for (std::size_t y = 0; y < N; ++y) column[y] = lines[y][x];
      column = to_points(column);
      for (std::size_t y = 0; y < N; ++y) hn::StoreU(column[y], floats, points + (y * N + x) * point_pitch + c);
    }
  }
}

template <std::size_t N>
void transform_output(const float* points, int64_t point_pitch, int64_t channels, float* pixels, int64_t line_pitch) {
  for (int64_t c = 0; c < channels; c += lanes) {
    std::array<Line<N - 2>, N> lines{};
#pragma GCC unroll 6
    for (std::size_t y = 0; y < N; ++y) {
      Line<N> line{};
      for (std::size_t x = 0; x < N; ++x) line[x] = hn::LoadU(floats, points + (y * N + x) * point_pitch + c);
      lines[y] = from_points(line);
    }
    for (std::size_t x = 0; x < N - 2; ++x) {
      Line<N> column{};
      for (std::size_t y = 0; y < N; ++y) column[y] = lines[y][x];
      const Line<N - 2> result = from_points(column);
      for (std::size_t y = 0; y < N - 2; ++y) hn::StoreU(result[y], floats, pixels + y * line_pitch + x * channels + c);
    }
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
