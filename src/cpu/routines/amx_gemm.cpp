#include "cpu/routines/amx_gemm.hpp"

#include <algorithm>
#include <cstring>

namespace anybatch::cpu {
namespace {

using amx::tile_side;

/// The rows or the columns of a block: two tiles.
constexpr int64_t block_side = 2 * tile_side;
/// The tiles of A should stay in the L2 cache while all the weights stream past.
constexpr int64_t most_tile_bytes = 1 << 20;

}  // namespace

std::optional<AmxGemm> AmxGemm::of(const Gemm& gemm, Word word, const std::vector<Segment>& segments,
                                   int64_t group_columns, int64_t group_bytes) {
  if (word != Word::two_bf16 || gemm.depth() < tile_side || !amx::is_usable()) return std::nullopt;
  return AmxGemm(gemm, segments, group_columns, group_bytes);
}

AmxGemm::AmxGemm(const Gemm& gemm, const std::vector<Segment>& segments, int64_t group_columns, int64_t group_bytes)
    : gemm_(gemm), group_columns_(group_columns), group_bytes_(group_bytes), steps_(ceil_div(gemm.depth(), tile_side)) {
  int64_t k = 0;
  for (Segment rest : segments) {
    while (rest.words > 0) {
      const int64_t words = std::min(rest.words, tile_side - k % tile_side);
      pieces_.push_back({rest.offset, k / tile_side * amx::tile_bytes + k % tile_side * word_bytes, words});
      rest = {rest.offset + words * word_bytes, rest.words - words};
      k += words;
    }
  }
}

Memory AmxGemm::pack(const std::byte* words) const {
  const int64_t depth = gemm_.depth();
  Memory packed(gemm_.padded_columns() / tile_side * strip_bytes());
  std::memset(packed.data(), 0, packed.bytes());
  for (const Panel& panel : gemm_.panels()) {
    for (int64_t column = 0; column < panel.columns; column += tile_side) {
      const Panel strip{.columns = std::min(tile_side, panel.columns - column), .width = tile_side};
      Gemm::pack(strip, words + (panel.first + column) * depth * word_bytes, {1, depth}, depth,
                 packed.data() + start_of(panel) + column / tile_side * strip_bytes());
    }
  }
  return packed;
}

void AmxGemm::multiply(std::span<const std::byte* const> rows, std::span<const Panel> panels, const Memory& weights,
                       const Finish& finish) const {
  const amx::Tiles registers;
  const int64_t blocks = ceil_div(std::ssize(rows), block_side);
  const int64_t turns = std::min(ceil_div(blocks * 2 * strip_bytes(), most_tile_bytes), blocks);
  for (int64_t turn = 0; turn < turns; ++turn) {
    const Share own_blocks(blocks, turns, turn);
    const Share own(own_blocks.first * block_side, std::min(own_blocks.last * block_side, std::ssize(rows)));
    const std::byte* tiles = nullptr;
    for (const Panel& panel : panels) {
      if (tiles == nullptr || panel.first % group_columns_ == 0)
        tiles = tiles_of(rows.subspan(own.first, own.size()), panel.first / group_columns_);
      multiply_panel(tiles, own, panel, weights, finish);
    }
  }
}

/// Rows past the last keep whatever was there, and their sums are never read.
const std::byte* AmxGemm::tiles_of(std::span<const std::byte* const> rows, int64_t group) const {
  std::byte* const tiles = scratch_bytes(Scratch::pixels, ceil_div(std::ssize(rows), tile_side) * strip_bytes());
  std::byte* strip = tiles;
  for (int64_t row = 0; row < std::ssize(rows); row += tile_side, strip += strip_bytes()) {
    if (gemm_.depth() % tile_side != 0) std::memset(strip + strip_bytes() - amx::tile_bytes, 0, amx::tile_bytes);
    amx::fill_tiles(rows.subspan(row, std::min(tile_side, std::ssize(rows) - row)), group * group_bytes_, pieces_,
                    strip);
  }
  return tiles;
}

void AmxGemm::multiply_panel(const std::byte* tiles, Share rows, const Panel& panel, const Memory& weights,
                             const Finish& finish) const {
  auto* const sums = scratch<float>(Scratch::sums, block_side * panel.width);
  const int64_t panel_bytes = panel.width / tile_side * strip_bytes();
  const std::span<const std::byte> rest =
      std::span(weights.data(), weights.bytes()).subspan(start_of(panel) + panel_bytes);
  const std::span<const std::byte> next_panel = rest.first(std::min(panel_bytes, std::ssize(rest)));
  const int64_t blocks = ceil_div(rows.size(), block_side) * ceil_div(panel.width, block_side);
  const int64_t rows_at_once = strip::capacity / panel.width;
  for (int64_t row = 0, block = 0; row < rows.size(); row += block_side) {
    const int64_t height = std::min(block_side, rows.size() - row);
    for (int64_t column = 0; column < panel.width; column += block_side) {
      const Share upcoming(std::ssize(next_panel), blocks, block++);
      amx::multiply({.a = tiles + row / tile_side * strip_bytes(),
                     .b = weights.data() + start_of(panel) + column / tile_side * strip_bytes(),
                     .has_two_a = height > tile_side,
                     .has_two_b = column + tile_side < panel.width,
                     .steps = steps_,
                     .sums = sums + column,
                     .sums_pitch = panel.width,
                     .upcoming = next_panel.subspan(upcoming.first, upcoming.size())});
    }
    for (int64_t done = 0; done < height; done += rows_at_once) {
      finish(rows.first + row + done, panel.first,
             {sums + done * panel.width, panel.width, std::min(rows_at_once, height - done), panel.columns});
    }
  }
}

}  // namespace anybatch::cpu
