#include <algorithm>
#include <cmath>

#include "eval/build.hpp"
#include "passes/passes.hpp"

namespace anybatch {
namespace {

/// Below this, f16's subnormal steps of 6e-8 leave a tensor's largest values fewer than 11 bits.
constexpr float smallest_normal_f16 = 6.1e-5F;

bool fits_f16(const Value& operand) {
  if (operand.constant() == nullptr) return true;
  float largest = 0;
  for (const float x : operand.constant()->values<float>()) largest = std::max(largest, std::abs(x));
  return largest <= largest_f16 && (largest >= smallest_normal_f16 || largest == 0);
}

}  // namespace

Graph with_arithmetic(const Graph& graph, const ArithmeticChoice& choice) {
  return rewrite(graph, [&](const Value& old, std::vector<Value> operands) {
    Op op = old.op();
    if (is_product(old) && old.dtype() == DType::f32) {
      Arithmetic arithmetic = choice(old.origin());
      if (arithmetic == Arithmetic::f16 && !std::ranges::all_of(operands, fits_f16)) arithmetic = Arithmetic::f32;
      auto* conv = std::get_if<op::Conv>(&op);
      (conv != nullptr ? conv->arithmetic : std::get<op::MatMul>(op).arithmetic) = arithmetic;
    }
    return apply(std::move(op), std::move(operands));
  });
}

}  // namespace anybatch
