#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

// Intel's matrix unit, for bf16. A tile is 16 rows of 16 words: pairs of bf16 along K in A and B, and f32 sums.
namespace anybatch::cpu::amx {

constexpr std::int64_t tile_side = 16;
constexpr std::int64_t tile_row_bytes = 64;
constexpr std::int64_t tile_bytes = tile_side * tile_row_bytes;

/// Whether the processor has it and the system lets this process use it. The first call asks for that.
bool is_usable();

/// Holds the tile registers of this thread, which makes its context switches slower.
class Tiles {
 public:
  Tiles();
  Tiles(const Tiles&) = delete;
  Tiles& operator=(const Tiles&) = delete;
  ~Tiles();
};

/// Up to 16 words on their way from a row of A into a row of a tile. Offsets are in bytes.
struct Piece {
  std::int64_t from = 0;
  std::int64_t to = 0;
  std::int64_t words = 0;
};

/// Copies at most 16 rows of A into a strip of tiles along K.
void fill_tiles(std::span<const std::byte* const> rows, std::int64_t row_offset, std::span<const Piece> pieces,
                std::byte* tiles);

/// One or two strips of A by one or two of B. Each strip is `steps` tiles along K, and the next follows it.
struct Block {
  const std::byte* a = nullptr;
  const std::byte* b = nullptr;
  bool has_two_a = false;
  bool has_two_b = false;
  std::int64_t steps = 0;
  float* sums = nullptr;
  std::int64_t sums_pitch = 0;          ///< In elements.
  std::span<const std::byte> upcoming;  ///< What to prefetch meanwhile.
};

/// Needs Tiles. A sum depends on its own row and column alone.
void multiply(const Block& block);

}  // namespace anybatch::cpu::amx
