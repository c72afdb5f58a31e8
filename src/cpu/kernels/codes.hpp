#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "graph/codes.hpp"

namespace anybatch::cpu {

/// The codes of a panel of B, whose width is that of the kernel.
struct CodePanel {
  const BlockCodes* format = nullptr;
  const std::uint32_t* codes = nullptr;  ///< [words, width]. A word has a column's next few, the low bits first.
  const std::byte* scales = nullptr;     ///< [blocks, width], like the zeros.
  const std::byte* zeros = nullptr;
};

/// For each width of panel, at [vectors - 1]. Both go through whole words of codes, and so perhaps past the end of K.
struct PanelKernels {
  int64_t lanes = 0;
  std::array<void (*)(const CodePanel&, float* weights), 4> widen{};
  std::array<void (*)(const CodePanel&, const float* row, float* sums), 4> multiply_row{};
};

PanelKernels panel_kernels(const CodeFormat& format);

}  // namespace anybatch::cpu
