#include "cpu/kernels/amx.hpp"

#ifdef __x86_64__
#include <cpuid.h>
#include <immintrin.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#endif

namespace anybatch::cpu::amx {

#ifdef __x86_64__
namespace {

using std::int64_t;

/// What ldtilecfg reads: all eight tiles at their full size.
struct alignas(64) Configuration {
  std::array<std::uint8_t, 16> palette{1};
  std::array<std::uint16_t, 16> row_bytes{64, 64, 64, 64, 64, 64, 64, 64};
  std::array<std::uint8_t, 16> rows{16, 16, 16, 16, 16, 16, 16, 16};
};

// In assembly, because GCC's intrinsics do not tell the optimiser which memory they touch.

template <int Tile>
void load(const std::byte* from) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(tile_row_bytes), "i"(Tile) : "memory");
}

/// Does not push other data out of the L1 cache.
template <int Tile>
void load_once(const std::byte* from) {
  asm volatile("tileloaddt1 (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(tile_row_bytes), "i"(Tile) : "memory");
}

template <int Sums, int A, int B>
void add_product() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(Sums), "i"(A), "i"(B));
}

/// Tiles 0 to 3 are the sums, as two rows of two.
template <int Sums>
void store(const Block& block) {
  float* const to = block.sums + (Sums / 2 * block.sums_pitch + Sums % 2) * tile_side;
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" ::"r"(to), "r"(4 * block.sums_pitch), "i"(Sums) : "memory");
}

template <bool TwoA, bool TwoB>
void multiply_strips(const Block block) {
  const int64_t strip_bytes = block.steps * tile_bytes;
  const int64_t lines = (std::ssize(block.upcoming) / tile_row_bytes + block.steps - 1) / block.steps;
  const std::byte* upcoming = block.upcoming.data();
  asm volatile("tilezero %%tmm0; tilezero %%tmm1; tilezero %%tmm2; tilezero %%tmm3" ::);
  for (int64_t at = 0; at < strip_bytes; at += tile_bytes) {
    load<4>(block.a + at);
    load_once<6>(block.b + at);
    add_product<0, 4, 6>();
    if constexpr (TwoB) {
      load_once<7>(block.b + strip_bytes + at);
      add_product<1, 4, 7>();
    }
    if constexpr (TwoA) {
      load<5>(block.a + strip_bytes + at);
      add_product<2, 5, 6>();
    }
    if constexpr (TwoA && TwoB) add_product<3, 5, 7>();
    for (int64_t line = 0; line < lines; ++line, upcoming += tile_row_bytes) __builtin_prefetch(upcoming, 0, 2);
  }
  store<0>(block);
  if constexpr (TwoB) store<1>(block);
  if constexpr (TwoA) store<2>(block);
  if constexpr (TwoA && TwoB) store<3>(block);
}

}  // namespace

bool is_usable() {
  static const bool usable = [] {
    constexpr unsigned amx_bf16 = 1U << 22;
    constexpr int request_permission = 0x1023;  // ARCH_REQ_XCOMP_PERM, which older systems' headers lack.
    constexpr int tile_data = 18;
    std::array<unsigned, 4> words{};
    return __get_cpuid_count(7, 0, words.data(), &words[1], &words[2], &words[3]) != 0 && (words[3] & amx_bf16) != 0 &&
           syscall(SYS_arch_prctl, request_permission, tile_data) == 0;
  }();
  return usable;
}

Tiles::Tiles() {
  static constexpr Configuration configuration;
  asm volatile("ldtilecfg %0" ::"m"(configuration));
}

Tiles::~Tiles() { asm volatile("tilerelease"); }

[[gnu::target("avx512f")]] void fill_tiles(std::span<const std::byte* const> rows, int64_t row_offset,
                                           std::span<const Piece> pieces, std::byte* tiles) {
  for (const Piece& piece : pieces) {
    const auto mask = static_cast<__mmask16>((1U << piece.words) - 1);
    const int64_t from = row_offset + piece.from;
    std::byte* to = tiles + piece.to;
    for (const std::byte* row : rows) {
      _mm512_mask_storeu_epi32(to, mask, _mm512_maskz_loadu_epi32(mask, row + from));
      to += tile_row_bytes;
    }
  }
}

void multiply(const Block& block) {
  if (block.has_two_a)
    return block.has_two_b ? multiply_strips<true, true>(block) : multiply_strips<true, false>(block);
  return block.has_two_b ? multiply_strips<false, true>(block) : multiply_strips<false, false>(block);
}
#else
bool is_usable() { return false; }
Tiles::Tiles() = default;
Tiles::~Tiles() = default;
void fill_tiles(std::span<const std::byte* const> /*rows*/, std::int64_t /*row_offset*/,
                std::span<const Piece> /*pieces*/, std::byte* /*tiles*/) {}
void multiply(const Block& /*block*/) {}
#endif

}  // namespace anybatch::cpu::amx
