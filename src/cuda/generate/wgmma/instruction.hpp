#pragma once

#include "cuda/generate/printer.hpp"

namespace anybatch::cuda::wgmma {

/// sums += a * b, for M = 64 and 32 bytes of K.
struct Instruction {
  DType element;
  int64_t columns;
  bool a_in_registers;           ///< Which no later instruction may read; kernels/attention_wgmma.cuh says why.
  bool b_is_transposed = false;  ///< Whether the rows of B run along N, which only 16-bit types allow.
  bool is_fp8 = false;           ///< Whether bytes are E4M3 codes.
  bool a_is_transposed = false;  ///< Whether the rows of A, in shared memory, run along M.
};

/// Prints it as `function(sums, a, b, adds)`, since it names each accumulator register.
void print_multiply(Printer& out, std::string_view function, const Instruction& instruction);

}  // namespace anybatch::cuda::wgmma
