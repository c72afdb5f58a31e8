#pragma once

#include "cpu/kernels/codes.hpp"
#include "cpu/routines/gemm.hpp"
#include "graph/lazy_tensor.hpp"

namespace anybatch::cpu {

/// Weights of a few bits, which stay so in memory. A panel is widened where it is used.
class CodedWeights {
 public:
  CodedWeights(const Gemm& gemm, BlockCodes format);

  /// The panels of the codes, then those of the scales, then those of any zeros.
  Memory pack(const CodeTensors& tensors) const;

  /// The panel as the microkernel takes it, valid until this thread widens another.
  const std::byte* widened(const Memory& packed, const Panel& panel) const;
  /// Whether `multiply` takes this many rows, and costs less than storing the panel.
  bool multiplies(std::size_t rows) const { return rows <= 2 && whole_words_depth() == format_.depth; }
  /// The microkernel's sums, bit for bit, from weights that are widened in registers. Valid as long as scratch is.
  SumTile multiply(const Memory& packed, const Panel& panel, std::span<const std::byte* const> rows) const;

 private:
  /// In bytes, from the start of the packed weights.
  struct Offsets {
    int64_t codes;
    int64_t scales;
    int64_t zeros;
  };

  int64_t whole_words_depth() const { return format_.words() * 32 / format_.bits; }
  Offsets offsets_after(int64_t columns) const;
  CodePanel locate(const Memory& packed, const Panel& panel) const;

  const Gemm& gemm_;
  BlockCodes format_;
  PanelKernels kernels_;
};

}  // namespace anybatch::cpu
