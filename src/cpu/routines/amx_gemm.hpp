#pragma once

#include "cpu/kernels/amx.hpp"
#include "cpu/routines/gemm.hpp"

namespace anybatch::cpu {

/// A Gemm of bf16 on AMX. It takes any number of rows, since the vector kernels round otherwise.
class AmxGemm {
 public:
  /// Takes the sums of some rows from `row` on, and of some columns from `column` on.
  using Finish = std::function<void(int64_t row, int64_t column, const SumTile&)>;

  /// None unless the processor has AMX and the layer suits it. Each group's part of A is `group_bytes` further on.
  static std::optional<AmxGemm> of(const Gemm& gemm, Word word, const std::vector<Segment>& segments,
                                   int64_t group_columns, int64_t group_bytes);

  /// Packs a dense [columns, depth] matrix of words.
  Memory pack(const std::byte* words) const;
  void multiply(std::span<const std::byte* const> rows, std::span<const Panel> panels, const Memory& weights,
                const Finish& finish) const;

 private:
  AmxGemm(const Gemm& gemm, const std::vector<Segment>& segments, int64_t group_columns, int64_t group_bytes);

  int64_t strip_bytes() const { return steps_ * amx::tile_bytes; }
  int64_t start_of(const Panel& panel) const { return panel.width_before / amx::tile_side * strip_bytes(); }
  const std::byte* tiles_of(std::span<const std::byte* const> rows, int64_t group) const;
  void multiply_panel(const std::byte* tiles, Share rows, const Panel& panel, const Memory& weights,
                      const Finish& finish) const;

  const Gemm& gemm_;
  int64_t group_columns_;
  int64_t group_bytes_;
  int64_t steps_;  ///< The tiles along K.
  std::vector<amx::Piece> pieces_;
};

}  // namespace anybatch::cpu
