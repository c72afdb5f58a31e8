// The scalar operations of graph/scalar.hpp, under the same names. Kernels are compiled without FMA contraction, so
// each operation rounds the same in whichever kernel it is fused into.
#pragma once

#include "checks.cuh"

namespace op {

template <class To, class From>
INLINE auto cast(From x) {
  if constexpr (same<To, f16> || same<To, bf16>) {
    return widen(narrow<To>(static_cast<f32>(x)));
  } else if constexpr (same<To, f32> && is_byte<From>) {
    // Puts the byte in the mantissa of 2^23 and subtracts, since a conversion has a quarter of an add's throughput.
    constexpr u32 bias = same<From, i8> ? 128 : 0;
    return __uint_as_float(0x4B000000 | (static_cast<u8>(x) ^ bias)) - (8388608.0F + bias);
  } else if constexpr (is_real<From> && !is_real<To> && !same<To, bool> && sizeof(To) < 4) {
    return static_cast<To>(static_cast<i32>(x));
  } else {
    return static_cast<To>(x);
  }
}

template <class To>
INLINE To saturate(f32 x) {
  return narrow<To>(x);
}

#if __CUDA_ARCH__ >= 890
/// Two to an instruction.
template <int n>
INLINE Pack<u8, n> e4m3_codes(const f32 (&x)[n]) {
  static_assert(n == 0 || __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1204, "FP8 needs NVRTC 12.4 or later");
  Pack<u32, ceil_div(n, 4)> words;
#pragma unroll
  for (int i = 0; i < n; i += 4) {
    asm("{.reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; cvt.rn.satfinite.e4m3x2.f32 high, %4, %3; "
        "mov.b32 %0, {low, high};}"
        : "=r"(words[i / 4])
        : "f"(x[i]), "f"(x[(i + 1) % n]), "f"(x[(i + 2) % n]), "f"(x[(i + 3) % n]));
  }
  return bit_cast<Pack<u8, n>>(words);
}

template <class T>
INLINE u8 e4m3_code(T x) {
  const T one[1] = {x};
  return e4m3_codes(one)[0];
}
#endif

#define FROM_LIBRARY(name, function)                  \
  INLINE f32 name(f32 x) { return ::function##f(x); } \
  INLINE f64 name(f64 x) { return ::function(x); }
FROM_LIBRARY(floor, floor)
FROM_LIBRARY(ceil, ceil)
FROM_LIBRARY(round, rint)
FROM_LIBRARY(sqrt, sqrt)
FROM_LIBRARY(exp, exp)
FROM_LIBRARY(log, log)
FROM_LIBRARY(tanh, tanh)
FROM_LIBRARY(erf, erf)
FROM_LIBRARY(sin, sin)
FROM_LIBRARY(cos, cos)
FROM_LIBRARY(tan, tan)
FROM_LIBRARY(asin, asin)
FROM_LIBRARY(acos, acos)
FROM_LIBRARY(atan, atan)
FROM_LIBRARY(sinh, sinh)
FROM_LIBRARY(cosh, cosh)
FROM_LIBRARY(asinh, asinh)
FROM_LIBRARY(acosh, acosh)
FROM_LIBRARY(atanh, atanh)
FROM_LIBRARY(abs, fabs)
#undef FROM_LIBRARY

// The hardware's exponential and reciprocal are within 2e-7 of the true sigmoid, at a fifth of the instructions.
INLINE f32 sigmoid(f32 x) {
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x * -1.44269504F));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(1.0F + x));
  return x;
}
INLINE f64 sigmoid(f64 x) { return 1.0 / (1.0 + ::exp(-x)); }

/// For results that are rounded to 16 bits or fewer: one SFU instruction in place of two, since SiLU is bound by the
/// SFU. On an H100 it is within 4e-6.
INLINE f32 rough_sigmoid(f32 x) {
#if __CUDA_ARCH__ >= 750
  asm("tanh.approx.f32 %0, %1;" : "=f"(x) : "f"(0.5F * x));
  return __fmaf_rn(x, 0.5F, 0.5F);
#else
  return sigmoid(x);
#endif
}

/// For the same: a third of the instructions, and within 1e-6. The polynomial is a minimax fit
/// of log2(1 - erf(t)), and decreases for all t, so it needs no clamp.
INLINE f32 rough_erf(f32 x) {
  const f32 t = ::fabsf(x);
  f32 power = __fmaf_rn(t, -0.002944161F, 0.029590053F);
  power = __fmaf_rn(t, __fmaf_rn(t, __fmaf_rn(t, power, -0.14866564F), -0.91850936F), -1.627889F) * t;
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(power));
  return ::copysignf(1.0F - power, x);
}

/// For the same: two additions in place of the SFU. It is exact below 2^22, but for the sign of a zero.
INLINE f32 rough_round(f32 x) { return x + 0x1.8p23F - 0x1.8p23F; }

/// Integers are computed unsigned, where overflow wraps.
template <class T>
INLINE auto wrapping(T x) {
  if constexpr (is_real<T>) {
    return x;
  } else if constexpr (sizeof(T) == 8) {
    return static_cast<u64>(x);
  } else {
    return static_cast<u32>(x);
  }
}

#define FOR_ANY_TYPE(name, expression) \
  template <class T>                   \
  INLINE T name(T a, T b) {            \
    return static_cast<T>(expression); \
  }
FOR_ANY_TYPE(add, wrapping(a) + wrapping(b))
FOR_ANY_TYPE(sub, wrapping(a) - wrapping(b))
FOR_ANY_TYPE(mul, wrapping(a) * wrapping(b))
FOR_ANY_TYPE(div, b == 0 ? 0 : a / b)
FOR_ANY_TYPE(rem, b == 0 ? 0 : a % b)
FOR_ANY_TYPE(min, a < b || a != a ? a : b)
FOR_ANY_TYPE(max, a > b || a != a ? a : b)
FOR_ANY_TYPE(bit_and, a& b)
FOR_ANY_TYPE(bit_or, a | b)
FOR_ANY_TYPE(bit_xor, a ^ b)
FOR_ANY_TYPE(shift_left, wrapping(b) < 8 * sizeof(T) ? wrapping(a) << b : 0)
FOR_ANY_TYPE(shift_right, wrapping(b) < 8 * sizeof(T) ? a >> b : 0)
#undef FOR_ANY_TYPE

INLINE f32 div(f32 a, f32 b) { return a / b; }
INLINE f64 div(f64 a, f64 b) { return a / b; }
INLINE f32 rem(f32 a, f32 b) { return ::fmodf(a, b); }
INLINE f64 rem(f64 a, f64 b) { return ::fmod(a, b); }
INLINE f32 pow(f32 a, f32 b) { return ::powf(a, b); }
INLINE f64 pow(f64 a, f64 b) { return ::pow(a, b); }
INLINE f32 fma(f32 a, f32 b, f32 c) { return __fmaf_rn(a, b, c); }
INLINE f64 fma(f64 a, f64 b, f64 c) { return __fma_rn(a, b, c); }
INLINE i32 fma(i32 a, i32 b, i32 c) { return a * b + c; }

#if __CUDA_ARCH__ >= 800
INLINE f32 min(f32 a, f32 b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
INLINE f32 max(f32 a, f32 b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
#endif

template <class T>
INLINE T neg(T x) {
  return static_cast<T>(-wrapping(x));
}

template <class T>
INLINE T abs(T x) {
  return x > 0 ? x : neg(x);
}

template <class T>
INLINE T bit_not(T x) {
  return same<T, bool> ? !x : static_cast<T>(~wrapping(x));
}

template <class T>
INLINE T pow(T base, T exponent) {
  // A negative power of an integer truncates to 0, unless the base is 1 or -1.
  if (exponent < 0 && abs(base) != 1) return 0;
  T power = 1;
  for (auto bits = wrapping(abs(exponent)); bits != 0; bits >>= 1, base = mul(base, base)) {
    if (bits & 1) power = mul(power, base);
  }
  return power;
}

template <class T>
INLINE bool equal(T a, T b) {
  return a == b;
}

template <class T>
INLINE bool less(T a, T b) {
  return a < b;
}

template <class T>
INLINE bool less_equal(T a, T b) {
  return a <= b;
}

template <class T>
INLINE T select(bool test, T a, T b) {
  return test ? a : b;
}

}  // namespace op

/// An index out of range reads element 0, and fails its sample's check. That happens as the thread ends, because a
/// branch at each index would keep the loads from overlapping.
struct IndexCheck {
  const Frame& f;
  Offset sample;
  bool failed = false;

  INLINE i64 wrap_index(i64 index, i64 size) {
    const i64 wrapped = index < 0 ? index + size : index;
    const bool is_inside = static_cast<u64>(wrapped) < static_cast<u64>(size);
    failed |= !is_inside;
    return is_inside ? wrapped : 0;
  }

  INLINE ~IndexCheck() {
    if (failed) fail_check(f, sample, f.index_check);
  }
};
