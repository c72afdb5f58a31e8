#include "cpu/routines/coded_weights.hpp"

#include <cstring>

namespace anybatch::cpu {
namespace {

/// A panel's part of the scales or the zeros, as [blocks, width].
void pack_blocks(const Tensor& numbers, const Panel& panel, std::byte* to) {
  if (numbers.size() == 0) return;
  const int64_t blocks = numbers.shape()[1];
  const std::size_t size = size_of(numbers.dtype());
  std::memset(to, 0, blocks * panel.width * size);
  strip::move_for(size)(to, {panel.width, 1}, &numbers.bytes()[panel.first * blocks * size], {1, blocks}, blocks,
                        panel.columns);
}

}  // namespace

CodedWeights::CodedWeights(const Gemm& gemm, BlockCodes format)
    : gemm_(gemm), format_(std::move(format)), kernels_(panel_kernels(format_)) {}

CodedWeights::Offsets CodedWeights::offsets_after(int64_t columns) const {
  const int64_t code_bytes = format_.words() * word_bytes;
  const int64_t scale_bytes = format_.blocks() * static_cast<int64_t>(size_of(format_.scale_type));
  const int64_t zero_bytes =
      format_.zero_type ? format_.blocks() * static_cast<int64_t>(size_of(*format_.zero_type)) : 0;
  return {columns * code_bytes, gemm_.padded_columns() * code_bytes + columns * scale_bytes,
          gemm_.padded_columns() * (code_bytes + scale_bytes) + columns * zero_bytes};
}

Memory CodedWeights::pack(const CodeTensors& tensors) const {
  Memory packed(offsets_after(gemm_.padded_columns()).zeros);
  gemm_.pack(tensors.codes.bytes().data(), format_.words(), packed.data());
  for (const Panel& panel : gemm_.panels()) {
    const Offsets at = offsets_after(panel.width_before);
    pack_blocks(tensors.scales, panel, packed.data() + at.scales);
    pack_blocks(tensors.zeros, panel, packed.data() + at.zeros);
  }
  return packed;
}

CodePanel CodedWeights::locate(const Memory& packed, const Panel& panel) const {
  const Offsets at = offsets_after(panel.width_before);
  return {&format_, reinterpret_cast<const std::uint32_t*>(packed.data() + at.codes), packed.data() + at.scales,
          packed.data() + at.zeros};
}

const std::byte* CodedWeights::widened(const Memory& packed, const Panel& panel) const {
  auto* weights = scratch<float>(Scratch::weights, whole_words_depth() * panel.width);
  kernels_.widen.at(panel.width / kernels_.lanes - 1)(locate(packed, panel), weights);
  return reinterpret_cast<const std::byte*>(weights);
}

SumTile CodedWeights::multiply(const Memory& packed, const Panel& panel, std::span<const std::byte* const> rows) const {
  auto* sums = scratch<float>(Scratch::sums, std::ssize(rows) * panel.width);
  for (std::size_t i = 0; i < rows.size(); ++i) {
    kernels_.multiply_row.at(panel.width / kernels_.lanes - 1)(
        locate(packed, panel), reinterpret_cast<const float*>(rows[i]), sums + i * panel.width);
  }
  return {sums, panel.width, std::ssize(rows), panel.columns};
}

}  // namespace anybatch::cpu
