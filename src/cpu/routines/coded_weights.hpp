#pragma once

#include "cpu/routines/gemm.hpp"
#include "graph/lazy_tensor.hpp"

namespace anybatch::cpu {

/// Weights of a few bits, which stay so in memory. A panel is widened where it is used.
class CodedWeights {
 public:
  CodedWeights(const Gemm& gemm, const BlockCodes& codes);

  /// The panels of the codes, then those of the scales, then those of any zeros.
  Memory pack(const BlockCodes::Tensors& tensors) const;

  /// The panel as the microkernel takes it, valid until this thread widens another.
  const std::byte* widened(const Memory& packed, const Panel& panel) const;
  /// The microkernel's sums, bit for bit, from weights that are widened in registers. Valid as long as scratch is.
  SumTile multiply(const Memory& packed, const Panel& panel, std::span<const std::byte* const> rows) const;
  /// Up to this many rows, widening for each costs less than storing the panel.
  static constexpr std::size_t most_rows = 2;

 private:
  CodedPanel locate(const Memory& packed, const Panel& panel) const;

  const Gemm& gemm_;
  CodeKernels kernels_;
  int64_t block_;
  int64_t blocks_;
  int64_t words_;  ///< Of codes, in a column.
  bool has_zeros_;
};

}  // namespace anybatch::cpu
