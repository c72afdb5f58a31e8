#include "cpu/kernels/codes.hpp"

#include <utility>

#include "interpreter/strip/targets.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/kernels/codes.cpp"
#include <hwy/foreach_target.h>

#include "cpu/kernels/vectors-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace anybatch::HWY_NAMESPACE {
namespace {

using cpu::CodePanel;

// Each kind of code gives the weights for the low bits of `fields`. `offsets` are -zero * scale.

template <int Bits>
struct Integers {
  static constexpr int bits = Bits;

  explicit Integers(const CodeFormat& /*format*/) {}
  HWY_INLINE Floats operator()(Ints fields, Floats scales, Floats offsets) const {
    return hn::MulAdd(hn::ConvertTo(floats, fields & splat((1 << bits) - 1)), scales, offsets);
  }
};

struct TableOf16 {
  static constexpr int bits = 4;

  explicit TableOf16(const CodeFormat& format)
      : values(format.values.data()), low(hn::LoadU(floats, values)), high(hn::LoadU(floats, values + 16 - lanes)) {}
  HWY_INLINE Floats operator()(Ints fields, Floats scales, Floats /*offsets*/) const {
#if HWY_TARGET == HWY_AVX3
    return Floats{_mm512_maskz_permutexvar_ps(0xFFFF, fields.raw, low.raw)} * scales;
#elif HWY_TARGET == HWY_AVX2
    const __m256 is_high = hn::BitCast(floats, hn::ShiftLeft<28>(fields)).raw;
    return scales * Floats{_mm256_blendv_ps(_mm256_permutevar8x32_ps(low.raw, fields.raw),
                                            _mm256_permutevar8x32_ps(high.raw, fields.raw), is_high)};
#else
    return hn::GatherIndex(floats, values, fields & splat(15)) * scales;
#endif
  }

  const float* values;
  Floats low;
  Floats high;
};

/// Products take subnormals as zero, so those are found by arithmetic on normal numbers.
struct EightBitFloats {
  static constexpr int bits = 8;

  explicit EightBitFloats(const CodeFormat& format)
      : shift(splat(23 - format.fraction_bits)),
        rebias(splat((127 - format.exponent_bias) << 23)),
        least_normal(splat(format.values[1 << format.fraction_bits])) {}
  HWY_INLINE Floats operator()(Ints fields, Floats scales, Floats /*offsets*/) const {
    const Floats as_normal = hn::BitCast(floats, ((fields & splat(0x7F)) << shift) + rebias);
    const Floats magnitude = hn::Min(as_normal, hn::MulSub(as_normal, splat(2.F), least_normal));
    return hn::CopySignToAbs(magnitude, hn::BitCast(floats, hn::ShiftLeft<24>(fields))) * scales;
  }

  Ints shift;
  Ints rebias;
  Floats least_normal;
};

template <class T>
HWY_INLINE auto load_at(const std::byte* numbers, int64_t at) {
  return hn::LoadU(Tag<T>(), reinterpret_cast<const T*>(numbers) + at);
}

HWY_INLINE Floats scales_at(const CodePanel& panel, int64_t at) {
  const DType type = panel.format->scale_type;
  if (type == DType::f32) return load_at<float>(panel.scales, at);
  if (type == DType::f16) return hn::PromoteTo(floats, load_at<hwy::float16_t>(panel.scales, at));
  if (type == DType::bf16) return hn::PromoteTo(floats, load_at<hwy::bfloat16_t>(panel.scales, at));
  const Ints codes = hn::PromoteTo(ints, load_at<std::uint8_t>(panel.scales, at));
  return hn::GatherIndex(floats, panel.format->scale_values.data(), codes);
}

HWY_INLINE Floats zeros_at(const CodePanel& panel, int64_t at) {
  if (!panel.format->zero_type) return splat(static_cast<float>(panel.format->common_zero));
  if (panel.format->zero_type == DType::f32) return load_at<float>(panel.zeros, at);
  return hn::ConvertTo(floats, hn::PromoteTo(ints, load_at<std::uint8_t>(panel.zeros, at)));
}

/// Calls `use(k, vector, weights)` for each step along K and each vector of the panel's columns, in that order.
template <class Kind, int Vectors, class Use>
HWY_INLINE void for_each_weight(const CodePanel& panel, const Use& use) {
  constexpr int per_word = 32 / Kind::bits;
  constexpr int64_t width = int64_t{Vectors} * lanes;
  const Kind weights_of(*panel.format);
  const int64_t depth = panel.format->depth;
  const auto* codes = reinterpret_cast<const std::int32_t*>(panel.codes);
  for (int64_t block = 0, k = 0; k < depth; ++block) {
    std::array<Floats, Vectors> scales{};
    std::array<Floats, Vectors> offsets{};
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) {
      scales[v] = scales_at(panel, block * width + v * lanes);
      offsets[v] = hn::Neg(zeros_at(panel, block * width + v * lanes) * scales[v]);
    }
    for (const int64_t end = std::min(k + panel.format->block, depth); k < end; k += per_word, codes += width) {
      prefetch<width * 4>(codes + 16 * width);
      std::array<Ints, Vectors> fields{};
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) fields[v] = hn::LoadU(ints, codes + v * lanes);
#pragma GCC unroll 16
      for (int i = 0; i < per_word; ++i) {
#pragma GCC unroll 4
        for (int v = 0; v < Vectors; ++v) {
          use(k + i, v, weights_of(fields[v], scales[v], offsets[v]));
          fields[v] = hn::ShiftRight<Kind::bits>(fields[v]);
        }
      }
    }
  }
}

template <class Kind, int Vectors>
void widen(const CodePanel& panel, float* to) {
  for_each_weight<Kind, Vectors>(panel, [to](int64_t k, int v, Floats weights)
                                            HWY_ATTR { hn::StoreU(weights, floats, to + (k * Vectors + v) * lanes); });
}

template <class Kind, int Vectors>
void multiply_row(const CodePanel& panel, const float* row, float* to) {
  std::array<Floats, Vectors> sums{};
  for_each_weight<Kind, Vectors>(panel, [&](int64_t k, int v, Floats weights)
                                            HWY_ATTR { sums[v] = FloatProduct::add(sums[v], splat(row[k]), weights); });
#pragma GCC unroll 4
  for (int v = 0; v < Vectors; ++v) hn::StoreU(sums[v], floats, to + v * lanes);
}

template <class Kind, int... Vectors>
cpu::PanelKernels kernels_of(std::integer_sequence<int, Vectors...>) {
  return {lanes, {widen<Kind, Vectors + 1>...}, {multiply_row<Kind, Vectors + 1>...}};
}

}  // namespace

cpu::PanelKernels panel_kernels(const CodeFormat& format) {
  constexpr std::make_integer_sequence<int, max_vectors> widths;
  if (!format.values.empty())
    return format.bits == 4 ? kernels_of<TableOf16>(widths) : kernels_of<EightBitFloats>(widths);
  if (format.bits == 2) return kernels_of<Integers<2>>(widths);
  return format.bits == 4 ? kernels_of<Integers<4>>(widths) : kernels_of<Integers<8>>(widths);
}

}  // namespace anybatch::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace anybatch {

HWY_EXPORT(panel_kernels);

cpu::PanelKernels cpu::panel_kernels(const CodeFormat& format) { return HWY_DYNAMIC_DISPATCH(panel_kernels)(format); }

}  // namespace anybatch
#endif
