#include "cpu/routines/coded_weights.hpp"

namespace anybatch::cpu {

CodedWeights::CodedWeights(const Gemm& gemm, const BlockCodes& codes)
    : gemm_(gemm),
      kernels_(code_kernels(codes.bits)),
      block_(codes.block),
      blocks_(gemm.depth() / codes.block),
      words_(gemm.depth() * codes.bits / 32),
      has_zeros_(codes.has_zeros) {}

Memory CodedWeights::pack(const BlockCodes::Tensors& tensors) const {
  const int64_t row_bytes = gemm_.padded_columns() * word_bytes;
  Memory packed((words_ + (has_zeros_ ? 2 : 1) * blocks_) * row_bytes);
  gemm_.pack(tensors.codes.bytes().data(), words_, packed.data());
  gemm_.pack(tensors.scales.bytes().data(), blocks_, packed.data() + words_ * row_bytes);
  if (has_zeros_) gemm_.pack(tensors.zeros.bytes().data(), blocks_, packed.data() + (words_ + blocks_) * row_bytes);
  return packed;
}

CodedPanel CodedWeights::locate(const Memory& packed, const Panel& panel) const {
  const auto* scales =
      reinterpret_cast<const float*>(packed.data()) + words_ * gemm_.padded_columns() + panel.width_before * blocks_;
  return {reinterpret_cast<const std::uint32_t*>(packed.data()) + panel.width_before * words_, scales,
          has_zeros_ ? scales + blocks_ * gemm_.padded_columns() : nullptr, block_, blocks_};
}

const std::byte* CodedWeights::widened(const Memory& packed, const Panel& panel) const {
  auto* weights = scratch<float>(Scratch::weights, gemm_.depth() * panel.width);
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
