// What is sorted: an element's value and its position, so that no two of a list are equal and ties go to the first.
#pragma once

#include "base.cuh"

/// For a value of 64 bits. A shorter one shares a u64 with its position, which is the low word.
struct alignas(16) WideKey {
  u64 value;
  u32 position;
  u32 unused;  ///< Padding would be copied byte by byte.

  INLINE bool operator<(const WideKey& other) const {
    return value != other.value ? value < other.value : position < other.position;
  }
  INLINE explicit operator u32() const { return position; }
};

/// After all others.
template <class Key>
INLINE Key no_key() {
  if constexpr (same<Key, u64>) {
    return ~u64{0};
  } else {
    return {~u64{0}, ~0U};
  }
}

// A key's digits are its bytes, from the least significant.
template <class Key>
constexpr int digit_count = same<Key, u64> ? 8 : 12;

INLINE u32 digit_of(u64 key, int place) { return key >> 8 * place & 255; }
INLINE u32 digit_of(const WideKey& key, int place) {
  return place < 4 ? digit_of(key.position, place) : digit_of(key.value, place - 4);
}

INLINE u64 with_digit(u64 key, int place, u32 digit) {
  return key ^ (static_cast<u64>(digit_of(key, place) ^ digit) << 8 * place);
}
INLINE WideKey with_digit(const WideKey& key, int place, u32 digit) {
  if (place < 4) return {key.value, static_cast<u32>(with_digit(key.position, place, digit))};
  return {with_digit(key.value, place - 4, digit), key.position};
}

/// Unsigned bits that ascend as the values do, with NaN last and the two zeros equal.
template <class T>
INLINE u64 ascending_bits(T x) {
  constexpr u64 sign = u64{1} << (8 * sizeof(T) - 1), all = sign | (sign - 1);
  if constexpr (is_real<T>) {
    const T tidy = x + T{0};
    const u64 bits = same<T, f32> ? __float_as_uint(tidy) : __double_as_longlong(tidy);
    return x != x ? all : bits ^ (bits & sign ? all : sign);
  } else {
    return (static_cast<u64>(x) ^ (static_cast<T>(-1) < T{0} ? sign : 0)) & all;
  }
}

template <bool largest_first, class T>
INLINE auto key_of(T element, u32 position) {
  const auto x = widen(element);
  const u64 bits = ascending_bits(x) ^ (largest_first ? ~u64{0} : 0);
  if constexpr (sizeof(x) > 4) {
    return WideKey{bits, position};
  } else {
    return bits << 32 | position;
  }
}
