// What the kernels need beyond Highway's own operations.

// Highway includes this once for each instruction set.
#if defined(ANYBATCH_KERNEL_VECTORS) == defined(HWY_TARGET_TOGGLE)
#ifdef ANYBATCH_KERNEL_VECTORS
#undef ANYBATCH_KERNEL_VECTORS
#else
#define ANYBATCH_KERNEL_VECTORS
#endif

#include <algorithm>
#include <array>
#include <type_traits>

#include "cpu/kernels/kernels.hpp"
#include "interpreter/strip/vector_math-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace anybatch::HWY_NAMESPACE {

/// A tile's accumulators, one row of B and one broadcast word of A must fit in the 32 or 16 vector registers.
constexpr int max_vectors = HWY_TARGET == HWY_AVX3 || HWY_ARCH_ARM_A64 ? 4 : 2;

/// Prefetches into the L2 cache. An invalid address does not fault.
template <std::int64_t Bytes = 1>
HWY_INLINE void prefetch(const void* address) {
  for (std::int64_t line = 0; line < Bytes; line += cpu::cache_line) {
    __builtin_prefetch(static_cast<const std::byte*>(address) + line, 0, 2);
  }
}

/// f32 as it is, and integers as i32.
template <class T>
HWY_INLINE auto load_widened(const T* from) {
  const auto stored = hn::LoadU(Tag<T>(), from);
  if constexpr (sizeof(T) == 1) {
    return hn::PromoteTo(ints, stored);
  } else {
    return stored;
  }
}

/// Touches only the first `count` elements.
template <class T>
HWY_INLINE auto load_widened(const T* from, std::int64_t count) {
  std::array<T, lanes> whole{};
#if HWY_TARGET == HWY_AVX3
  hn::StoreU(hn::MaskedLoad(hn::FirstN(Tag<T>(), count), Tag<T>(), from), Tag<T>(), whole.data());
#else
  std::copy_n(from, count, whole.begin());
#endif
  return load_widened(whole.data());
}

template <class T>
HWY_INLINE void store_first(Vector<T> v, T* to, std::int64_t count) {
#if HWY_TARGET == HWY_AVX3
  hn::BlendedStore(v, hn::FirstN(Tag<T>(), count), Tag<T>(), to);
#else
  std::array<T, lanes> whole;
  hn::StoreU(v, Tag<T>(), whole.data());
  std::copy_n(whole.begin(), count, to);
#endif
}

HWY_INLINE Vector<std::uint8_t> low_bytes(Ints x) {
#if HWY_TARGET == HWY_AVX3
  return {_mm512_maskz_cvtepi32_epi8(0xFFFF, x.raw)};
#else
  return hn::U8FromU32(hn::BitCast(Tag<std::uint32_t>(), x & splat(0xFF)));
#endif
}

/// Applies the epilogue to one vector of accumulators and stores it, by the same arithmetic as a FinishKernel.
HWY_INLINE void finish_vector(const cpu::ShortFinish& finish, Floats sums, std::int64_t row, std::int64_t column) {
  Floats x = hn::MulAdd(sums, hn::LoadU(floats, finish.scale + column), hn::LoadU(floats, finish.bias + column));
  if (finish.residual.first != nullptr) {
    const auto* residual = reinterpret_cast<const float*>(finish.residual.at(row));
    x = hn::MulAdd(hn::LoadU(floats, residual + column), splat(finish.residual_scale), x);
  }
  auto* result = reinterpret_cast<float*>(const_cast<std::byte*>(finish.result.at(row)));
  hn::StoreU(at_most(at_least(x, splat(finish.lowest)), splat(finish.highest)), floats, result + column);
}

// The multiply-accumulate for each kind of Word. GCC reorders an unrolled loop of them until the accumulators spill, so
// on x86 they are pinned with inline assembly.

struct FloatProduct {
  using Lane = float;
  static HWY_INLINE Floats add(Floats sum, Floats a, Floats b) {
#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3
    asm("vfmadd231ps %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
    return sum;
#else
    return hn::MulAdd(a, b, sum);
#endif
  }
};

struct ShortProducts {
  using Lane = std::int32_t;
  static HWY_INLINE Ints add(Ints sum, Ints a, Ints b) {
#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3
    Ints pairs;
    asm("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+v"(sum.raw), "=&v"(pairs.raw) : "v"(a.raw), "v"(b.raw));
    return sum;
#elif HWY_TARGET == HWY_SCALAR
    const auto low = [](Ints x) { return hn::ShiftRight<16>(hn::ShiftLeft<16>(x)); };
    return sum + low(a) * low(b) + hn::ShiftRight<16>(a) * hn::ShiftRight<16>(b);
#else
    constexpr hn::ScalableTag<std::int16_t> shorts;
    Ints second = hn::Zero(ints);
    const Ints first =
        hn::ReorderWidenMulAccumulate(ints, hn::BitCast(shorts, a), hn::BitCast(shorts, b), hn::Zero(ints), second);
    return sum + hn::RearrangeToOddPlusEven(first, second);
#endif
  }
};

#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3
struct BytePairProducts {
  using Lane = std::int32_t;
  /// The ones that widen the pairs are read from memory, since AVX2 has no register left for them.
  static HWY_INLINE Ints add(Ints sum, Ints a, Ints b) {
    alignas(64) static constexpr auto ones = [] {
      std::array<std::int16_t, 2 * lanes> all{};
      all.fill(1);
      return all;
    }();
    Ints pairs;
    asm("vpmaddubsw %3, %2, %1; vpmaddwd %4, %1, %1; vpaddd %1, %0, %0"
        : "+v"(sum.raw), "=&v"(pairs.raw)
        : "v"(a.raw), "v"(b.raw), "m"(ones));
    return sum;
  }
};
#endif

#if HWY_ARCH_ARM_A64
/// Here both operands are signed.
struct ByteProducts {
  using Lane = std::int32_t;
  static HWY_INLINE Ints add(Ints sum, Ints a, Ints b) {
    asm(".arch_extension dotprod; sdot %0.4s, %1.16b, %2.16b" : "+w"(sum.raw) : "w"(a.raw), "w"(b.raw));
    return sum;
  }
};
#elif HWY_TARGET == HWY_AVX3
struct ByteProducts {
  using Lane = std::int32_t;
  /// In assembly, because the intrinsic would need all the kernels compiled for one more instruction set.
  static HWY_INLINE Ints add(Ints sum, Ints a, Ints b) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
    return sum;
  }
};

struct Bf16Products {
  using Lane = float;
  static HWY_INLINE Floats add(Floats sum, Floats a, Floats b) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
    return sum;
  }
};
#endif

}  // namespace anybatch::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
