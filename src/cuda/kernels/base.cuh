// What every kernel includes. The generator has already defined `frame_words` and `Offset`, an integer type that can
// index all that a launch touches.
#pragma once

#include "frame.cuh"

#define INLINE __device__ __forceinline__

using boolean = bool;
using u8 = unsigned char;
using i8 = signed char;
using u16 = unsigned short;
using i16 = short;
using u32 = unsigned;
using i32 = int;
using u64 = unsigned long long;
using i64 = long long;
using f32 = float;
using f64 = double;
// These two exist only in memory: in registers they are f32.
struct f16 {
  u16 bits;
};
struct bf16 {
  u16 bits;
};

template <class A, class B>
constexpr bool same = false;
template <class A>
constexpr bool same<A, A> = true;
template <class T>
constexpr bool is_real = same<T, f32> || same<T, f64>;
template <class T>
constexpr bool is_byte = same<T, u8> || same<T, i8>;

template <class To, class From>
INLINE To bit_cast(const From& from) {
  union {
    From from;
    To to;
  } bits{from};
  return bits.to;
}

template <class T>
INLINE constexpr T ceil_div(T a, int b) {
  return (a + b - 1) / b;
}

/// A kernel's parameters. The words are addresses of buffers, and numbers that are not baked into the source.
struct Frame : FrameHead {
  u64 word[frame_words];
};

/// Tells the compiler that an address is in global memory, so that it avoids generic loads and stores.
template <class T>
INLINE T* global(u64 address) {
#ifdef GENERIC_POINTERS
  return reinterpret_cast<T*>(address);
#else
  return static_cast<T*>(__cvta_global_to_generic(address));
#endif
}

INLINE u32 block_of_launch(const Frame& f) { return f.backwards ? gridDim.x - 1 - blockIdx.x : blockIdx.x; }

#ifdef TAKES_FRAMES
/// Where a launch serves several sizes, each block works as if the launch were for its own size alone.
INLINE Frame own_frame(const Frame& given) {
  if (given.parts == 0) return given;
  const Frame* const frames = global<const Frame>(given.table);
  const u32 block = block_of_launch(given);
  u32 own = 0;  // Not a pointer: with one that moves in this loop, NVRTC 12 and 13 never finish some kernels.
#pragma unroll 1
  for (u32 count = given.parts; count > 1; count -= count / 2) {
    if (frames[own + count / 2].first_block <= block) own += count / 2;
  }
  return frames[own];
}
INLINE u32 block_number(const Frame& f) { return block_of_launch(f) - f.first_block; }
#else
INLINE const Frame& own_frame(const Frame& given) { return given; }
INLINE u32 block_number(const Frame& f) { return block_of_launch(f); }
#endif

/// Uses a shuffle, so that the compiler knows that the result is warp-uniform.
INLINE int warp_number() { return __shfl_sync(~0U, threadIdx.x / 32, 0); }

/// Programmatic dependent launch: lets the next kernel start its preamble while this one runs.
INLINE void release_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/// Waits for the previous kernel to finish. Before this, a kernel may touch only memory that no kernel writes.
INLINE void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

template <class T>
INLINE T widen(T x) {
  return x;
}
INLINE f32 widen(f16 x) {
  f32 y;
  asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x.bits));
  return y;
}
INLINE f32 widen(bf16 x) { return __uint_as_float(u32{x.bits} << 16); }

/// Converts a register's value to its stored type. From f32 to an integer it rounds and saturates.
template <class Stored, class T>
INLINE Stored narrow(T x) {
  if constexpr (same<Stored, T>) {
    return x;
  } else if constexpr (same<Stored, f16>) {
    f16 y;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y.bits) : "f"(x));
    return y;
  } else if constexpr (same<Stored, bf16>) {
    const u32 bits = __float_as_uint(x);  // NaN has the bits that cvt gives it in `narrow_pack`.
    return {static_cast<u16>(x != x ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)};
  } else {
    constexpr int count = 1 << 8 * sizeof(Stored);
    constexpr int lowest = static_cast<Stored>(-1) < 0 ? -count / 2 : 0;
    return static_cast<Stored>(min(max(__float2int_rn(x), lowest), lowest + count - 1));
  }
}

/// Adjacent elements, aligned for vector loads and stores.
template <class T, int n>
struct alignas(sizeof(T) * n < 16 ? sizeof(T) * n : 16) Pack {
  T lane[n];

  INLINE T& operator[](int i) { return lane[i]; }
  INLINE const T& operator[](int i) const { return lane[i]; }
};

/// The widest words that a pack is made of. Moving those keeps the compiler from splitting a load by element.
template <int bytes>
INLINE auto words_of() {
  if constexpr (bytes >= 16) {
    return Pack<uint4, bytes / 16>{};
  } else if constexpr (bytes == 8) {
    return uint2{};
  } else if constexpr (bytes == 4) {
    return u32{};
  } else if constexpr (bytes == 2) {
    return u16{};
  } else {
    return u8{};
  }
}

/// A predicated load: unless `inside`, it reads nothing and gives zeros.
template <int n, class T>
INLINE Pack<T, n> load_pack(const T* from, bool inside = true) {
  auto words = words_of<sizeof(T) * n>();
  if (inside) words = *reinterpret_cast<const decltype(words)*>(from);
  return bit_cast<Pack<T, n>>(words);
}

template <class T, int n>
INLINE void store_pack(T* to, const Pack<T, n>& pack) {
  using Words = decltype(words_of<sizeof(T) * n>());
  *reinterpret_cast<Words*>(to) = bit_cast<Words>(pack);
}

/// `narrow` for each value, two or four to an instruction where the hardware can.
template <class Stored, class T, int n>
INLINE Pack<Stored, n> narrow_pack(const T (&x)[n]) {
#if __CUDA_ARCH__ >= 800
  if constexpr (same<Stored, f16> && n % 2 == 0) {
    Pack<u32, n / 2> words;
#pragma unroll
    for (int i = 0; i < n; i += 2) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(words[i / 2]) : "f"(x[i + 1]), "f"(x[i]));
    return bit_cast<Pack<Stored, n>>(words);
  } else if constexpr (same<Stored, bf16> && n % 2 == 0) {
    Pack<u32, n / 2> words;
#pragma unroll
    for (int i = 0; i < n; i += 2) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(words[i / 2]) : "f"(x[i + 1]), "f"(x[i]));
    return bit_cast<Pack<Stored, n>>(words);
  } else if constexpr (is_byte<Stored> && same<T, f32> && n % 4 == 0) {
    Pack<u32, n / 4> words{};
#pragma unroll
    for (int i = n - 2; i >= 0; i -= 2) {  // Each instruction shifts the word up and puts two bytes below.
      const int low = __float2int_rn(x[i]);
      const int high = __float2int_rn(x[i + 1]);
      if constexpr (same<Stored, u8>) {
        asm("cvt.pack.sat.u8.s32.b32 %0, %1, %2, %0;" : "+r"(words[i / 4]) : "r"(high), "r"(low));
      } else {
        asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, %0;" : "+r"(words[i / 4]) : "r"(high), "r"(low));
      }
    }
    return bit_cast<Pack<Stored, n>>(words);
  } else
#endif
  {
    Pack<Stored, n> pack;
#pragma unroll
    for (int i = 0; i < n; ++i) pack[i] = narrow<Stored>(x[i]);
    return pack;
  }
}

/// Whether 0 <= position < size.
INLINE bool within(Offset position, Offset size) {
  if constexpr (sizeof(Offset) == 4) {
    return static_cast<u32>(position) < static_cast<u32>(size);
  } else {
    return static_cast<u64>(position) < static_cast<u64>(size);
  }
}

/// Returns index % size and leaves index / size, which peels the innermost loop's index off a flat one.
INLINE Offset take_counter(Offset& index, Offset size) {
  const Offset whole = index;
  index = sizeof(Offset) == 4 ? static_cast<u32>(whole) / static_cast<u32>(size) : whole / size;
  return whole - index * size;
}

/// `take_counter` for the M of a GEMM in which each sample has `rows`, or else the number that the frame's table says.
INLINE Offset take_row(const Frame& f, Offset& row, Offset rows) {
  if (f.table == 0) return take_counter(row, rows);
  const u64 place = global<const u64>(f.table)[row];
  row = place >> 32;
  return static_cast<u32>(place);
}

/// The sizes of a convolution that may change with the model's input.
struct Extent {
  int images;  ///< Of the whole batch.
  int in_height, in_width;
  int out_height, out_width;
  int pad_top, pad_left;
};
