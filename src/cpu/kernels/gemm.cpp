#include <sys/auxv.h>

#include <cstring>
#include <utility>

#include "cpu/kernels/kernels.hpp"
#include "interpreter/strip/targets.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/kernels/gemm.cpp"
#include <hwy/foreach_target.h>

#include "cpu/kernels/vectors-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace anybatch::HWY_NAMESPACE {
namespace {

using cpu::cache_line;
using cpu::GemmKernels;
using cpu::GemmTiles;
using cpu::word_bytes;

/// The accumulators of a tile, held in registers.
template <class Product, int Rows, int Vectors>
class TileSums {
 public:
  HWY_INLINE TileSums(const GemmTiles& tiles, int64_t row) : weights_(reinterpret_cast<const Lane*>(tiles.weights)) {
#pragma GCC unroll 6
    for (int r = 0; r < Rows; ++r) {
      rows_[r] = tiles.rows[row + r] + tiles.row_offset;
      const auto* start = reinterpret_cast<const Lane*>(tiles.start.at(row + r));
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) sums_[r][v] = hn::LoadU(tag, start + v * lanes);
    }
  }

  /// One step along K: multiplies the word at byte `at` of each row of A by the next row of B.
  HWY_INLINE void add_word(int64_t at) {
    std::array<Vector<Lane>, Vectors> columns{};
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) columns[v] = hn::LoadU(tag, weights_ + v * lanes);
    weights_ += Vectors * lanes;
#pragma GCC unroll 6
    for (int r = 0; r < Rows; ++r) {
      Lane word{};
      std::memcpy(&word, rows_[r] + at, word_bytes);
      const Vector<Lane> repeated = hn::Set(tag, word);
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) sums_[r][v] = Product::add(sums_[r][v], repeated, columns[v]);
    }
  }

  HWY_INLINE void store(const cpu::Rows to) const {
#pragma GCC unroll 24
    for (int i = 0; i < Rows * Vectors; ++i) {
      auto* row = reinterpret_cast<Lane*>(const_cast<std::byte*>(to.at(i / Vectors)));
      hn::StoreU(sums_[i / Vectors][i % Vectors], tag, row + i % Vectors * lanes);
    }
  }

  /// `how` is passed by value, so that stores cannot alias it.
  HWY_INLINE void finish(const cpu::ShortFinish how, int64_t row) const {
#pragma GCC unroll 24
    for (int i = 0; i < Rows * Vectors; ++i) {
      finish_vector(how, sums_[i / Vectors][i % Vectors], row + i / Vectors, i % Vectors * lanes);
    }
  }

 private:
  using Lane = typename Product::Lane;
  static constexpr Tag<Lane> tag{};

  std::array<std::array<Vector<Lane>, Vectors>, Rows> sums_{};
  std::array<const std::byte*, Rows> rows_;
  const Lane* weights_;
};

template <class Product, int Rows, int Vectors>
void multiply_tiles(const GemmTiles& tiles) {
  constexpr int unrolled = 4;
  constexpr int64_t row_bytes = Vectors * lanes * word_bytes;
  const std::byte* upcoming = tiles.upcoming;
  for (int64_t row = 0; row < tiles.count * Rows; row += Rows) {
    TileSums<Product, Rows, Vectors> sums(tiles, row);
    for (const cpu::Segment& segment : tiles.segments) {
      int64_t at = segment.offset;
#pragma GCC unroll 1
      for (int64_t left = segment.words & (unrolled - 1); left > 0; --left, at += word_bytes) sums.add_word(at);
      for (const int64_t end = segment.offset + segment.words * word_bytes; at != end; at += unrolled * word_bytes) {
        prefetch(upcoming);
        if (Rows <= 2 || unrolled * tiles.upcoming_step > row_bytes) {
          // There are only a few rows in all, which wait on memory: every line is asked for.
          prefetch<unrolled * row_bytes - cache_line>(upcoming + cache_line);
        } else if (row_bytes > cache_line && unrolled * tiles.upcoming_step > cache_line) {
          prefetch<row_bytes - cache_line>(upcoming + cache_line);
        }
        upcoming += unrolled * tiles.upcoming_step;
#pragma GCC unroll 4
        for (int i = 0; i < unrolled; ++i) sums.add_word(at + i * word_bytes);
      }
    }
    if constexpr (std::is_same_v<typename Product::Lane, float>) {
      if (tiles.finish) {
        sums.finish(*tiles.finish, row);
        continue;
      }
    }
    sums.store({tiles.sums.at(row), tiles.sums.pitch});
  }
}

/// Enough accumulators to hide the latency of two multiply-adds a cycle.
constexpr int row_vectors = 8;

void multiply_one_row(const float* row, int64_t depth, const float* weights, float* sums) {
  constexpr int64_t width = max_vectors * lanes;
  constexpr int panels = row_vectors / max_vectors;
  // Prefetching runs ahead within a long panel, and from a short one into its place in the next call.
  const int64_t panel = depth * width;
  const int64_t ahead = panel > 2048 ? 256 : panels * panel;
  std::array<Floats, row_vectors> totals{};
  totals.fill(hn::Zero(floats));
  for (int64_t k = 0; k < depth; ++k, weights += width) {
    const Floats x = splat(row[k]);
#pragma GCC unroll 8
    for (int v = 0; v < row_vectors; ++v) {
      const float* from = weights + v / max_vectors * panel + v % max_vectors * lanes;
      if (v % max_vectors * lanes * word_bytes % cache_line == 0) prefetch(from + ahead);
      totals[v] = FloatProduct::add(totals[v], x, hn::LoadU(floats, from));
    }
  }
  for (int v = 0; v < row_vectors; ++v) hn::StoreU(totals[v], floats, sums + v * lanes);
}

template <class Product, int... Size>
GemmKernels kernels_of(std::integer_sequence<int, Size...>) {
  GemmKernels kernels{lanes, max_vectors};
  ((kernels.by_size[Size / max_vectors][Size % max_vectors] =
        multiply_tiles<Product, Size / max_vectors + 1, Size % max_vectors + 1>),
   ...);
  if constexpr (std::is_same_v<Product, FloatProduct>) {
    kernels.multiply_row = multiply_one_row;
    kernels.row_panels = row_vectors / max_vectors;
  }
  return kernels;
}

}  // namespace

GemmKernels gemm_kernels(cpu::Word word) {
  constexpr std::make_integer_sequence<int, GemmKernels::max_rows * max_vectors> sizes;
#if HWY_ARCH_ARM_A64
  if (word == cpu::Word::four_bytes) return kernels_of<ByteProducts>(sizes);
#elif HWY_TARGET == HWY_AVX3
  if (word == cpu::Word::four_bytes) return kernels_of<ByteProducts>(sizes);
  if (word == cpu::Word::two_bf16) return kernels_of<Bf16Products>(sizes);
#endif
#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3
  if (word == cpu::Word::two_byte_pairs) return kernels_of<BytePairProducts>(sizes);
#endif
  return word == cpu::Word::one_float ? kernels_of<FloatProduct>(sizes) : kernels_of<ShortProducts>(sizes);
}

bool has_byte_dot_product() {
#if HWY_TARGET == HWY_AVX3
  return __builtin_cpu_supports("avx512vnni") != 0;
#elif HWY_ARCH_ARM_A64
  return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
#else
  return false;
#endif
}

bool has_byte_pair_product() { return is_avx; }

#if HWY_TARGET == HWY_AVX3
bool has_bf16_dot_product() { return __builtin_cpu_supports("avx512bf16") != 0; }

void narrow_to_bf16(const std::byte* from, int64_t bytes, std::byte* to) {
  const auto narrowed = [](Floats x) HWY_ATTR {
    Vector<std::uint16_t> halves;
    asm("vcvtneps2bf16 %1, %0" : "=v"(halves.raw) : "v"(x.raw));
    return halves;
  };
  const auto* values = reinterpret_cast<const float*>(from);
  auto* results = reinterpret_cast<std::uint16_t*>(to);
  int64_t left = bytes / word_bytes;
  for (; left >= lanes; left -= lanes, values += lanes, results += lanes)
    hn::StoreU(narrowed(load_widened(values)), Tag<std::uint16_t>(), results);
  if (left > 0) store_first(narrowed(load_widened(values, left)), results, left);
}
#else
bool has_bf16_dot_product() { return false; }
void narrow_to_bf16(const std::byte* /*from*/, int64_t /*bytes*/, std::byte* /*to*/) {}
#endif

std::string_view instruction_set() { return HWY_TARGET == HWY_AVX3 ? "AVX-512" : hwy::TargetName(HWY_TARGET); }

}  // namespace anybatch::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace anybatch {

HWY_EXPORT(gemm_kernels);
HWY_EXPORT(has_byte_dot_product);
HWY_EXPORT(has_byte_pair_product);
HWY_EXPORT(has_bf16_dot_product);
HWY_EXPORT(narrow_to_bf16);
HWY_EXPORT(instruction_set);

cpu::GemmKernels cpu::gemm_kernels(Word word) { return HWY_DYNAMIC_DISPATCH(gemm_kernels)(word); }
bool cpu::has_byte_dot_product() { return HWY_DYNAMIC_DISPATCH(has_byte_dot_product)(); }
bool cpu::has_byte_pair_product() { return HWY_DYNAMIC_DISPATCH(has_byte_pair_product)(); }
bool cpu::has_bf16_dot_product() { return HWY_DYNAMIC_DISPATCH(has_bf16_dot_product)(); }
void cpu::narrow_to_bf16(const std::byte* from, int64_t bytes, std::byte* to) {
  HWY_DYNAMIC_DISPATCH(narrow_to_bf16)(from, bytes, to);
}
std::string_view cpu::instruction_set() { return HWY_DYNAMIC_DISPATCH(instruction_set)(); }
void cpu::restrict_instruction_set(int64_t target) { hwy::SetSupportedTargetsForTest(target); }

}  // namespace anybatch
#endif
