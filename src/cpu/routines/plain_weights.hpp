#pragma once

#include "cpu/routines/gemm.hpp"

namespace anybatch::cpu {

/// Lazy filters, in panels that take no more room than the model's file does. A 16-bit float or a pair of bytes is
/// widened to a word where it is used. The direct method and Winograd's share one copy.
struct PlainWeights {
  PlainWeights(const kernel::Conv& conv, const Gemm& gemm, LayerWeights& store);

  /// [taps, channels, width].
  const std::byte* of(const Panel& panel) const { return packed->data() + panel.width_before * column_bytes; }

  int64_t column_bytes = 0;
  strip::Compute widen = nullptr;  ///< Null for f32.
  std::shared_ptr<const Memory> packed;
};

}  // namespace anybatch::cpu
