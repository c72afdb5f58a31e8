#pragma once

#include <functional>
#include <vector>

#include "cpu/kernels/kernels.hpp"
#include "cpu/routines/routine.hpp"

namespace anybatch::cpu {

/// The columns of B (the weights) that the microkernel takes at once: packed as [K, width], padded to whole vectors.
struct Panel {
  int64_t first = 0;
  int64_t columns = 0;
  int64_t width = 0;         ///< With the padding.
  int64_t width_before = 0;  ///< Of all the panels before it.
};

/// The product of some rows of A with one panel of B.
struct PanelProduct {
  std::span<const std::byte* const> rows;
  int64_t row_offset = 0;  ///< Added to each row, in bytes.
  const Panel* panel = nullptr;
  const std::byte* weights = nullptr;
  const std::byte* start = nullptr;  ///< The initial accumulator of each column; zeros if null.
  /// What to prefetch during the product. If empty, the weights that follow this panel.
  std::span<const std::byte> upcoming;
  /// If given, the microkernel applies this epilogue in registers, unless the panel has padding.
  std::optional<ShortFinish> short_finish;
  strip::Compute widen = nullptr;  ///< If given, each word of the weights is held in 2 bytes, and this widens it.
};

/// `count` words of weights at full width, valid until this thread widens others. With a null `widen` they are so
/// already.
const std::byte* as_words(strip::Compute widen, const std::byte* weights, int64_t count);

/// The blocking loops around the microkernel, for one shape of weights. `columns` is N, and `depth` is K in words.
class Gemm {
 public:
  /// The columns fall into `groups`, and no panel spans two. `segments` locate the K words of a row of A.
  Gemm(Word word, int64_t columns, int64_t groups, const std::vector<Segment>& segments);

  const std::vector<Panel>& panels() const { return panels_; }
  int64_t depth() const { return depth_; }
  int64_t padded_columns() const { return panels_.back().width_before + panels_.back().width; }
  /// Estimated, for one row with all the panels.
  int64_t cycles_per_row() const { return depth_ * padded_columns() / kernels_.lanes / 2; }
  /// Such as "6x64".
  std::string tile_name() const;

  /// Packs one panel of a [K, N] matrix of words. `from` points to the panel's first column.
  static void pack(const Panel& panel, const std::byte* from, strip::Pitches pitches, int64_t depth, std::byte* to);
  /// Packs all the panels of a dense [columns, depth] matrix. Each starts at word depth * width_before.
  void pack(const std::byte* from, int64_t depth, std::byte* to) const;

  /// Stores the accumulators of the panel's whole width.
  void multiply(const PanelProduct& product, Rows sums) const;
  /// Passes the accumulators to `finish(first row, tile)`, a few rows at a time.
  void multiply(const PanelProduct& product, const std::function<void(int64_t, const SumTile&)>& finish) const;
  /// How many of these consecutive panels `multiply_row` takes at once. 0 if it does not take the first.
  int64_t row_panels(std::span<const Panel> panels) const;
  /// One row with one segment. It gives the bits that `multiply` does.
  void multiply_row(const std::byte* row, const std::byte* weights, std::byte* sums) const;

 private:
  /// A block of K whose weights stay in cache while all the rows of A stream past.
  struct Pass {
    std::vector<Segment> segments;
    int64_t words = 0;
  };

  void run_passes(const PanelProduct& product, Rows sums,
                  const std::function<void(int64_t, const SumTile&)>* finish) const;

  GemmKernels kernels_;
  std::vector<Panel> panels_;
  std::vector<Pass> passes_;
  int64_t depth_ = 0;
  int64_t per_group_;
};

}  // namespace anybatch::cpu
