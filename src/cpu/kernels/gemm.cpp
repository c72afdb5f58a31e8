#include <cstring>
#include <utility>

#include "cpu/kernels/kernels.hpp"
#include "eval/targets.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/kernels/gemm.cpp"
#include <hwy/foreach_target.h>

#include "cpu/kernels/vectors-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace anybatch::HWY_NAMESPACE {
namespace {

using cpu::GemmKernels;
using cpu::GemmTile;
using cpu::word_bytes;

/// The sums of a tile, a row of weights and one word of a row must fit in the 32 or 16 vector registers.
constexpr int max_vectors = HWY_TARGET == HWY_AVX3 || HWY_ARCH_ARM_A64 ? 4 : 2;

template <class Product, int Rows, int Vectors>
void multiply_tile(const GemmTile& tile) {
  using Lane = typename Product::Lane;
  const Tag<Lane> tag;
  std::array<std::array<Vector<Lane>, Vectors>, Rows> sums;
#pragma GCC unroll 6
  for (int r = 0; r < Rows; ++r) {
    const auto* start = reinterpret_cast<const Lane*>(tile.start + r * tile.start_pitch);
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) sums[r][v] = hn::LoadU(tag, start + v * lanes);
  }

  const auto* weights = reinterpret_cast<const Lane*>(tile.weights);
  const std::byte* upcoming = tile.upcoming;
  for (const cpu::Segment& segment : tile.segments) {
    const int64_t first = tile.row_offset + segment.offset;
    for (int64_t at = first; at != first + segment.words * word_bytes; at += word_bytes) {
      __builtin_prefetch(upcoming, 0, 2);
      upcoming += tile.upcoming_step;
      std::array<Vector<Lane>, Vectors> columns;
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) columns[v] = hn::LoadU(tag, weights + v * lanes);
      weights += Vectors * lanes;
#pragma GCC unroll 6
      for (int r = 0; r < Rows; ++r) {
        Lane word{};
        std::memcpy(&word, tile.rows[r] + at, word_bytes);
        const Vector<Lane> repeated = hn::Set(tag, word);
#pragma GCC unroll 4
        for (int v = 0; v < Vectors; ++v) sums[r][v] = Product::add(sums[r][v], repeated, columns[v]);
      }
    }
  }

  auto* result = reinterpret_cast<Lane*>(tile.sums);
#pragma GCC unroll 6
  for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) hn::StoreU(sums[r][v], tag, result + (r * Vectors + v) * lanes);
  }
}

template <class Product, int... Size>
GemmKernels kernels_of(std::integer_sequence<int, Size...>) {
  GemmKernels kernels{lanes, max_vectors};
  ((kernels.by_size[Size / max_vectors][Size % max_vectors] =
        multiply_tile<Product, Size / max_vectors + 1, Size % max_vectors + 1>),
   ...);
  return kernels;
}

}  // namespace

GemmKernels gemm_kernels(cpu::Word word) {
  constexpr std::make_integer_sequence<int, GemmKernels::max_rows * max_vectors> sizes;
#if HWY_TARGET == HWY_AVX3
  if (word == cpu::Word::four_bytes) return kernels_of<ByteProducts>(sizes);
#endif
  return word == cpu::Word::one_float ? kernels_of<FloatProduct>(sizes) : kernels_of<ShortProducts>(sizes);
}

bool has_byte_dot_product() {
#if HWY_TARGET == HWY_AVX3
  return __builtin_cpu_supports("avx512vnni") != 0;
#else
  return false;
#endif
}

std::string_view instruction_set() { return HWY_TARGET == HWY_AVX3 ? "AVX-512" : hwy::TargetName(HWY_TARGET); }

}  // namespace anybatch::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace anybatch {

HWY_EXPORT(gemm_kernels);
HWY_EXPORT(has_byte_dot_product);
HWY_EXPORT(instruction_set);

cpu::GemmKernels cpu::gemm_kernels(Word word) { return HWY_DYNAMIC_DISPATCH(gemm_kernels)(word); }
bool cpu::has_byte_dot_product() { return HWY_DYNAMIC_DISPATCH(has_byte_dot_product)(); }
std::string_view cpu::instruction_set() { return HWY_DYNAMIC_DISPATCH(instruction_set)(); }

}  // namespace anybatch
#endif
