#include "builder/build.hpp"
#include "passes/passes.hpp"

namespace anybatch {

Graph with_matmuls_as_convs(const Graph& graph) {
  return rewrite(graph, [](const Value& old, std::vector<Value> operands) {
    if (old.as<op::MatMul>() != nullptr) {
      const Value& matrix = operands[1];
      const bool is_one_matrix = matrix.size() == matrix.dim(-2) * matrix.dim(-1);
      if (matrix.is_constant() && is_one_matrix) return pointwise_conv(operands[0], matrix);
    }
    return apply(old.op(), std::move(operands));
  });
}

}  // namespace anybatch
