#include "cpu/routines/gemm.hpp"

#include <algorithm>
#include <cstring>

#include "base/error.hpp"

namespace anybatch::cpu {
namespace {

// The weights of a pass should stay in the L1 cache.
constexpr int64_t weight_bytes_per_pass = 32 << 10;
constexpr int64_t most_words_per_pass = 256;

constexpr std::array<std::byte, 256> zeros{};

}  // namespace

const std::byte* as_words(strip::Compute widen, const std::byte* weights, int64_t count) {
  if (widen == nullptr) return weights;
  std::byte* words = scratch_bytes(Scratch::weights, round_up(count, strip::unit) * word_bytes);
  const strip::Operand narrow{.data = weights, .mask = -1};
  widen({.data = words, .columns = count}, &narrow);
  return words;
}

Gemm::Gemm(Word word, int64_t columns, int64_t groups, const std::vector<Segment>& segments)
    : kernels_(gemm_kernels(word)), per_group_(columns / groups) {
  const int64_t vectors = ceil_div(per_group_, kernels_.lanes);
  const int64_t count = ceil_div(vectors, kernels_.max_vectors);
  int64_t width_before = 0;
  for (int64_t group = 0; group < groups; ++group) {
    for (int64_t i = 0; i < count; ++i) {
      const Share share(vectors, count, i);
      const int64_t first = share.first * kernels_.lanes;
      const int64_t width = share.size() * kernels_.lanes;
      panels_.push_back({group * per_group_ + first, std::min(width, per_group_ - first), width, width_before});
      width_before += width;
    }
  }

  for (const Segment& segment : segments) depth_ += segment.words;
  const int64_t most = std::min(weight_bytes_per_pass / word_bytes / panels_.back().width, most_words_per_pass);
  const int64_t words_per_pass = ceil_div(depth_, std::max<int64_t>(ceil_div(depth_, most), 1));
  passes_.emplace_back();
  for (Segment rest : segments) {
    while (rest.words > 0) {
      if (passes_.back().words == words_per_pass) passes_.emplace_back();
      const int64_t words = std::min(rest.words, words_per_pass - passes_.back().words);
      passes_.back().segments.push_back({rest.offset, words});
      passes_.back().words += words;
      rest = {rest.offset + words * word_bytes, rest.words - words};
    }
  }
}

std::string Gemm::tile_name() const { return fmt::format("{}x{}", GemmKernels::max_rows, panels_.back().width); }

void Gemm::pack(const Panel& panel, const std::byte* from, strip::Pitches pitches, int64_t depth, std::byte* to) {
  if (panel.columns < panel.width) std::memset(to, 0, depth * panel.width * word_bytes);
  strip::move_for(word_bytes)(to, {panel.width, 1}, from, pitches, depth, panel.columns);
}

void Gemm::pack(const std::byte* from, int64_t depth, std::byte* to) const {
  for (const Panel& panel : panels_) {
    pack(panel, from + panel.first * depth * word_bytes, {1, depth}, depth,
         to + panel.width_before * depth * word_bytes);
  }
}

void Gemm::multiply(const PanelProduct& product, Rows sums) const { run_passes(product, sums, nullptr); }

void Gemm::multiply(const PanelProduct& product, const std::function<void(int64_t, const SumTile&)>& finish) const {
  const int64_t row_bytes = product.panel->width * word_bytes;
  run_passes(product, {scratch_bytes(Scratch::sums, std::ssize(product.rows) * row_bytes), row_bytes}, &finish);
}

int64_t Gemm::row_panels(std::span<const Panel> panels) const {
  const int64_t count = kernels_.row_panels;
  if (count == 0 || std::ssize(panels) < count) return 0;
  const Panel& first = panels.front();
  const Panel& last = panels[count - 1];
  const bool are_full =
      last.width_before + last.width - first.width_before == count * kernels_.max_vectors * kernels_.lanes;
  return are_full && first.first / per_group_ == last.first / per_group_ ? count : 0;
}

void Gemm::multiply_row(const std::byte* row, const std::byte* weights, std::byte* sums) const {
  kernels_.multiply_row(reinterpret_cast<const float*>(row), depth_, reinterpret_cast<const float*>(weights),
                        reinterpret_cast<float*>(sums));
}

void Gemm::run_passes(const PanelProduct& product, Rows sums,
                      const std::function<void(int64_t, const SumTile&)>* finish) const {
  const Panel& panel = *product.panel;
  const int64_t rows = std::ssize(product.rows);
  const int64_t tiles = ceil_div(rows, GemmKernels::max_rows);
  const int64_t height = rows / tiles;
  const int64_t taller_tiles = rows % tiles;
  const int64_t row_bytes = panel.width * word_bytes / (product.widen != nullptr ? 2 : 1);
  const int64_t vectors = panel.width / kernels_.lanes;
  const int64_t tiles_at_once = strip::capacity / panel.width / GemmKernels::max_rows;
  const std::byte* start = product.start != nullptr ? product.start : zeros.data();
  // With one block of K, a tile's accumulators overwrite the previous tile's, which are still in cache.
  const bool reuses_sums = finish != nullptr && passes_.size() == 1;

  const std::span upcoming = !product.upcoming.empty()
                                 ? product.upcoming
                                 : std::span(product.weights + passes_[0].words * row_bytes, depth_ * row_bytes);
  GemmTiles stack{.row_offset = product.row_offset,
                  .upcoming = upcoming.data(),
                  .upcoming_step = ceil_div(upcoming.size(), tiles * depth_)};
  const std::byte* weights = product.weights;
  for (const Pass& pass : passes_) {
    const bool finishes = finish != nullptr && &pass == &passes_.back();
    const bool kernel_finishes = finishes && product.short_finish && panel.columns == panel.width;
    const int64_t most_tiles = finishes && !kernel_finishes ? tiles_at_once : tiles;
    stack.segments = pass.segments;
    stack.weights = as_words(product.widen, weights, pass.words * panel.width);
    for (int64_t tile = 0, row = 0; tile < tiles; tile += stack.count) {
      const int64_t tile_rows = tile < taller_tiles ? height + 1 : height;
      stack.count = std::min((tile < taller_tiles ? taller_tiles : tiles) - tile, most_tiles);
      stack.rows = &product.rows[row];
      stack.sums = reuses_sums ? sums : sums.from(row);
      stack.start = &pass == &passes_.front() ? Rows{start, 0} : stack.sums;
      if (kernel_finishes) stack.finish = product.short_finish->from(row);
      kernels_.by_size[tile_rows - 1][vectors - 1](stack);
      if (finishes && !kernel_finishes)
        (*finish)(row, {stack.sums.first, panel.width, stack.count * tile_rows, panel.columns});
      row += stack.count * tile_rows;
      stack.upcoming += stack.count * pass.words * stack.upcoming_step;
    }
    weights += pass.words * row_bytes;
  }
}

}  // namespace anybatch::cpu
