#include "cuda/generate/wgmma/instruction.hpp"

namespace anybatch::cuda::wgmma {

void print_multiply(Printer& out, std::string_view function, const Instruction& instruction) {
  const auto& [element, columns, a_in_registers, b_is_transposed, is_fp8, a_is_transposed] = instruction;
  const bool has_integers = is_byte(element) && !is_fp8;
  const int64_t count = columns / 2;
  std::string registers;
  std::string sums;
  for (int64_t i = 0; i < count; ++i) {
    registers += fmt::format("{}%{}", i > 0 ? ", " : "", i);
    sums += fmt::format("{}\"+{}\"(sums[{}])", i > 0 ? ", " : "", has_integers ? 'r' : 'f', i);
  }
  static const std::map<DType, std::string_view> types{{DType::u8, "k32.s32.u8.s8"},
                                                       {DType::i8, "k32.s32.s8.s8"},
                                                       {DType::f16, "k16.f32.f16.f16"},
                                                       {DType::bf16, "k16.f32.bf16.bf16"},
                                                       {DType::f32, "k8.f32.tf32.tf32"}};
  // The signs of A and B, then whether each is transposed in shared memory.
  std::string flags = has_integers ? "" : ", 1, 1";
  if (is_half(element))
    flags += fmt::format("{}, {}", a_in_registers ? "" : a_is_transposed ? ", 1" : ", 0", b_is_transposed ? 1 : 0);
  const std::string a = a_in_registers
                            ? fmt::format("{{%{}, %{}, %{}, %{}}}", count + 2, count + 3, count + 4, count + 5)
                            : fmt::format("%{}", count + 2);
  out.line("INLINE void {}(Sum (&sums)[{}], {} a, u64 b, int adds) {{", function, count,
           a_in_registers ? "const Fragment&" : "u64");
  out.line(
      R"(  asm volatile("{{.reg .pred adds; setp.ne.b32 adds, %{}, 0; wgmma.mma_async.sync.aligned.m64n{}{} {{{}}}, {}, %{}, adds{};}}")",
      count + 1, columns, is_fp8 ? "k32.f32.e4m3.e4m3" : types.at(element), registers, a, count, flags);
  out.line("               : {} : \"l\"(b), \"r\"(adds), {});\n}}", sums,
           a_in_registers ? R"("r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]))" : R"("l"(a))");
}

}  // namespace anybatch::cuda::wgmma
