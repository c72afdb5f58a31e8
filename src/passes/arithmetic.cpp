#include <algorithm>

#include "builder/build.hpp"
#include "passes/passes.hpp"
#include "passes/weights.hpp"

namespace anybatch {
namespace {

/// A constant must not overflow f16, nor lie wholly among its subnormals, where steps of 6e-8 would leave even its
/// largest values fewer than 11 bits.
bool fits_f16(const Value& operand) {
  const float largest = operand.is_constant() ? largest_magnitude(operand) : 0;
  return largest == 0 || (largest > smallest_normal_f16 && largest <= largest_f16);
}

/// bf16 has the exponents of f32, but rounds the very largest, which masks are filled with, to infinity. Lazy weights
/// are no such masks.
bool fits_bf16(const Value& operand) {
  constexpr float largest_bf16 = 0x1.FEp127F;
  return operand.lazy() || !operand.is_constant() || largest_magnitude(operand) <= largest_bf16;
}

/// bf16 operands are stored as f32, so a depthwise layer, which waits on memory, would gain nothing.
bool suits_bf16(const Value& product) {
  const auto* conv = product.as<op::Conv>();
  const bool is_depthwise = conv != nullptr && conv->groups > 1 && product.operand(1).dim(3) == 1;
  return !is_depthwise && std::ranges::all_of(product.operands(), fits_bf16);
}

}  // namespace

int64_t tensor_core_bytes(const Value& conv, const Target& target) {
  const Arithmetic arithmetic = conv.as<op::Conv>()->arithmetic;
  if (is_byte(conv.operand(0).dtype())) return 1;
  return has_half_operands(arithmetic, target) ? 2 : arithmetic == Arithmetic::tf32 ? 4 : 0;
}

Graph with_arithmetic(const Graph& graph, const ArithmeticChoice& choice) {
  return rewrite(graph, [&](const Value& old, std::vector<Value> operands) {
    Op op = old.op();
    if (is_product(old) && old.dtype() == DType::f32) {
      Arithmetic arithmetic = choice(old.origin());
      if (arithmetic == Arithmetic::f16 && !std::ranges::all_of(operands, fits_f16)) arithmetic = Arithmetic::f32;
      if (arithmetic == Arithmetic::bf16 && !suits_bf16(old)) arithmetic = Arithmetic::f32;
      *arithmetic_in(op) = arithmetic;
    }
    return apply(std::move(op), std::move(operands));
  });
}

}  // namespace anybatch
