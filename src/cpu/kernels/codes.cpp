#include <utility>

#include "cpu/kernels/kernels.hpp"
#include "interpreter/strip/targets.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/kernels/codes.cpp"
#include <hwy/foreach_target.h>

#include "cpu/kernels/vectors-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace anybatch::HWY_NAMESPACE {
namespace {

using cpu::CodedPanel;

/// Calls `use(k, vector, weights)` for each step along K and each vector of the panel's columns, in that order.
template <int Bits, int Vectors, class Use>
HWY_INLINE void for_each_weight(const CodedPanel& panel, const Use& use) {
  constexpr int per_word = 32 / Bits;
  constexpr Tag<std::uint32_t> words;
  constexpr int64_t width = int64_t{Vectors} * lanes;
  const auto mask = hn::Set(words, (1U << Bits) - 1);
  const std::uint32_t* codes = panel.codes;
  for (int64_t block = 0, k = 0; block < panel.blocks; ++block) {
    std::array<Floats, Vectors> scales{};
    std::array<Floats, Vectors> offsets{};
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) {
      const int64_t at = block * width + v * lanes;
      const Floats zeros = panel.zeros != nullptr ? hn::LoadU(floats, panel.zeros + at) : splat(float{1 << (Bits - 1)});
      scales[v] = hn::LoadU(floats, panel.scales + at);
      offsets[v] = hn::Neg(zeros * scales[v]);
    }
    for (const int64_t end = k + panel.block; k < end; k += per_word, codes += width) {
      prefetch<width * 4>(codes + 16 * width);
      std::array<Vector<std::uint32_t>, Vectors> fields{};
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) fields[v] = hn::LoadU(words, codes + v * lanes);
#pragma GCC unroll 16
      for (int i = 0; i < per_word; ++i) {
#pragma GCC unroll 4
        for (int v = 0; v < Vectors; ++v) {
          use(k + i, v, hn::MulAdd(hn::ConvertTo(floats, hn::BitCast(ints, fields[v] & mask)), scales[v], offsets[v]));
          fields[v] = hn::ShiftRight<Bits>(fields[v]);
        }
      }
    }
  }
}

template <int Bits, int Vectors>
void widen(const CodedPanel& panel, float* to) {
  for_each_weight<Bits, Vectors>(panel, [to](int64_t k, int v, Floats weights)
                                            HWY_ATTR { hn::StoreU(weights, floats, to + (k * Vectors + v) * lanes); });
}

template <int Bits, int Vectors>
void multiply_row(const CodedPanel& panel, const float* row, float* to) {
  std::array<Floats, Vectors> sums{};
  for_each_weight<Bits, Vectors>(panel, [&](int64_t k, int v, Floats weights)
                                            HWY_ATTR { sums[v] = FloatProduct::add(sums[v], splat(row[k]), weights); });
#pragma GCC unroll 4
  for (int v = 0; v < Vectors; ++v) hn::StoreU(sums[v], floats, to + v * lanes);
}

template <int Bits, int... Vectors>
cpu::CodeKernels kernels_of(std::integer_sequence<int, Vectors...>) {
  return {lanes, {widen<Bits, Vectors + 1>...}, {multiply_row<Bits, Vectors + 1>...}};
}

}  // namespace

cpu::CodeKernels code_kernels(int bits) {
  constexpr std::make_integer_sequence<int, max_vectors> widths;
  return bits == 2 ? kernels_of<2>(widths) : bits == 4 ? kernels_of<4>(widths) : kernels_of<8>(widths);
}

}  // namespace anybatch::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace anybatch {

HWY_EXPORT(code_kernels);

cpu::CodeKernels cpu::code_kernels(int bits) { return HWY_DYNAMIC_DISPATCH(code_kernels)(bits); }

}  // namespace anybatch
#endif
