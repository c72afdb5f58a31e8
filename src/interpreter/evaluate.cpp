#include "interpreter/evaluate.hpp"

#include <algorithm>
#include <functional>

#include "base/error.hpp"
#include "base/system/threads.hpp"
#include "graph/element.hpp"
#include "graph/lazy_tensor.hpp"
#include "interpreter/ordered.hpp"
#include "interpreter/strip/program.hpp"

namespace anybatch {
namespace {

/// Sums the products of what two loads give, over the inner loops.
std::vector<Step> dot_product_steps(step::Load a, DType a_type, step::Load b, DType b_type, DType sum) {
  return {{std::move(a), a_type, {}}, {std::move(b), b_type, {}},   {ScalarOp::cast, sum, {0}},
          {ScalarOp::cast, sum, {1}}, {ScalarOp::mul, sum, {2, 3}}, {step::Reduce{ReduceOp::sum}, sum, {4}}};
}

/// The loops are the leading axes, m, n and k.
LoopNest matmul_nest(const Type& a, const Type& b, const Type& result) {
  const auto strides_of = [](const Sizes& shape) {
    Sizes strides = dense_strides(shape);
    for (std::size_t axis = 0; axis < shape.size(); ++axis) strides[axis] *= shape[axis] == 1 ? 0 : 1;
    return strides;
  };
  Sizes along_a = strides_of(a.shape);
  along_a.insert(along_a.end() - 1, 0);
  Sizes along_b = strides_of(b.shape);
  along_b.push_back(std::exchange(along_b[along_b.size() - 2], 0));
  LoopNest nest{result.shape,
                1,
                dot_product_steps({{0, {0, along_a}}, {}}, a.dtype, {{1, {0, along_b}}, {}}, b.dtype, result.dtype),
                {2, {0, dense_strides(result.shape)}}};
  nest.loops.push_back(a.shape.back());
  nest.store.at.strides.push_back(0);
  return nest;
}

/// The loops are n, p, q, the group and its filter, then r, s and the group's channel.
LoopNest conv_nest(const op::Conv& conv, const Type& image, const Type& weights, const Type& result) {
  const int64_t channels = weights.shape[3];
  const int64_t filters = weights.shape[0] / conv.groups;
  const Sizes in = dense_strides(image.shape);
  const Sizes w = dense_strides(weights.shape);
  const Sizes out = dense_strides(result.shape);
  const Affine y{-conv.pad_before[0], {0, conv.stride[0], 0, 0, 0, conv.dilation[0], 0, 0}};
  const Affine x{-conv.pad_before[1], {0, 0, conv.stride[1], 0, 0, 0, conv.dilation[1], 0}};
  Affine pixel{y.offset * in[1] + x.offset * in[2], {in[0], 0, 0, channels, 0, 0, 0, 1}};
  for (std::size_t loop = 0; loop < pixel.strides.size(); ++loop) {
    pixel.strides[loop] += y.strides[loop] * in[1] + x.strides[loop] * in[2];
  }
  const std::vector<Bound> in_image{{y, image.shape[1]}, {x, image.shape[2]}};
  const Access pixels{0, pixel};
  const step::Load load_pixel{pixels, in_image};
  const step::Load load_weight{{1, {0, {0, 0, 0, filters * w[0], w[0], w[1], w[2], 1}}}, {}};
  return {{result.shape[0], result.shape[1], result.shape[2], conv.groups, filters, weights.shape[1], weights.shape[2],
           channels},
          3,
          dot_product_steps(load_pixel, image.dtype, load_weight, weights.dtype, result.dtype),
          {2, {0, {out[0], out[1], out[2], filters, 1, 0, 0, 0}}}};
}

/// Calls `work(first, last)` for parts of [0, count). Most tensors here are tiny, and waking a thread would take longer
/// than computing them.
template <class Work>
void share_out(int64_t count, int64_t cycles, const Work& work) {
  constexpr int64_t cycles_per_task = 200'000;
  if (cycles < cycles_per_task) return work(0, count);
  const int64_t per_task = ceil_div(count, 1 + cycles / cycles_per_task);
  parallel_for(ceil_div(count, per_task),
               [&](int64_t task) { work(task * per_task, std::min((task + 1) * per_task, count)); });
}

/// Computes an operator whose operands are the buffers, in their order.
using Computation = std::function<void(const NestMemory&)>;

Computation computation_of(const std::vector<LoopNest>& nests) {
  return [programs = std::vector<StripProgram>(nests.begin(), nests.end())](const NestMemory& memory) {
    for (const StripProgram& program : programs) {
      share_out(program.blocks(), program.cycles(),
                [&](int64_t first, int64_t last) { program.run(memory, first, last); });
    }
  };
}

bool is_linear_layer(const op::Conv& conv, const Type& image, const Type& weights, const Type& result) {
  return result.dtype == DType::f32 && weights.shape[1] * weights.shape[2] == 1 && conv.stride == op::Conv{}.stride &&
         image.shape[1] == result.shape[1] && image.shape[2] == result.shape[2];
}

Computation linear_layer(int64_t groups, const Shape& weights, int64_t results) {
  return [groups, filters = weights[0] / groups, length = weights[3], results](const NestMemory& memory) {
    const auto* rows = reinterpret_cast<const float*>(memory.buffers[0].first);
    const auto* matrices = reinterpret_cast<const float*>(memory.buffers[1].first);
    share_out(results / filters, results * length / 8, [&](int64_t first, int64_t last) {
      for (int64_t i = first; i < last; ++i) {
        strip::multiply_row(rows + i * length, matrices + i % groups * filters * length, length, filters,
                            reinterpret_cast<float*>(memory.result) + i * filters);
      }
    });
  };
}

/// `result` is not empty, nor is an operand of a product.
Computation prepare(const Op& op, const std::vector<Type>& types, const Type& result) {
  if (const auto* conv = std::get_if<op::Conv>(&op)) {
    return is_linear_layer(*conv, types[0], types[1], result)
               ? linear_layer(conv->groups, types[1].shape, element_count(result.shape))
               : computation_of({conv_nest(*conv, types[0], types[1], result)});
  }
  if (std::holds_alternative<op::MatMul>(op)) return computation_of({matmul_nest(types[0], types[1], result)});
  if (!is_ordered(op)) return computation_of(nests_of(op, types));
  return [op, types](const NestMemory& memory) {
    std::array<const std::byte*, 4> data{};
    std::ranges::transform(memory.buffers, data.begin(), &SampleArray::first);
    run_ordered(op, types, data, memory.result);
  };
}

}  // namespace

Tensor evaluate(const Op& op, std::span<const Tensor> operands) {
  if (const auto* constant = std::get_if<op::Constant>(&op))
    return constant->lazy ? constant->lazy->kept() : constant->tensor;
  if (const auto* table = std::get_if<op::Table>(&op)) return table->contents();
  ensure(!std::holds_alternative<op::Input>(op), "an input is given, not computed");
  std::vector<Type> types;
  std::vector<SampleArray> buffers;
  for (const Tensor& operand : operands) {
    types.push_back({operand.dtype(), operand.shape()});
    buffers.push_back({operand.bytes().data()});
  }
  const Type type = infer(op, types);
  const bool is_product = std::holds_alternative<op::Conv>(op) || std::holds_alternative<op::MatMul>(op);
  if (is_product && (operands[0].size() == 0 || operands[1].size() == 0)) return Tensor::zeros(type.dtype, type.shape);
  Tensor result(type.dtype, type.shape);
  if (result.size() > 0) prepare(op, types, type)({buffers, result.mutable_bytes().data()});
  return result;
}

std::vector<Tensor> evaluate(const Graph& graph, std::span<const Tensor> inputs) {
  ensure(inputs.size() == graph.inputs.size(), "a graph is evaluated with one tensor for each input");
  const std::vector<Value> order = topological_order(graph);
  ValueMap<int> reads_left;
  for (const Value& value : order) {
    for (const Value& operand : value.operands()) ++reads_left[operand];
  }
  for (const Value& output : graph.outputs) ++reads_left[output];

  ValueMap<Tensor> tensors;
  for (std::size_t i = 0; i < inputs.size(); ++i) tensors[graph.inputs[i]] = inputs[i];
  const auto take = [&](const std::vector<Value>& values) {
    std::vector<Tensor> taken;
    for (const Value& value : values) {
      taken.push_back(tensors.at(value));
      if (--reads_left[value] == 0) tensors.erase(value);
    }
    return taken;
  };
  for (const Value& value : order) {
    if (!tensors.contains(value)) tensors[value] = evaluate(value.op(), take(value.operands()));
  }
  return take(graph.outputs);
}

std::vector<Tensor> evaluate_steps(const Graph& step, std::span<const Tensor> sequences,
                                   std::span<const Tensor> states) {
  struct Prepared {
    Computation compute;
    std::vector<SampleArray> operands;
    std::byte* result;
  };
  std::vector<Prepared> program;
  ValueMap<Tensor> tensors;
  const auto bytes_of = [&](const Value& value) { return tensors.at(without_reshapes(value)).bytes(); };
  for (const Value& value : topological_order(step)) {
    if (is_reshape(value)) continue;
    Tensor& tensor = tensors[value] = value.is_constant() ? *value.constant() : Tensor(value.dtype(), value.shape());
    if (value.operands().empty()) continue;
    std::vector<Type> types;
    std::vector<SampleArray> operands;
    for (const Value& operand : value.operands()) {
      types.push_back(operand.type());
      operands.push_back({bytes_of(operand).data()});
    }
    program.push_back({prepare(value.op(), types, value.type()), operands, tensor.mutable_bytes().data()});
  }
  const auto give = [&](std::size_t input, std::span<const std::byte> bytes) {
    std::ranges::copy(bytes, tensors.at(step.inputs[input]).mutable_bytes().begin());
  };

  const int64_t steps = sequences[0].shape()[0];
  Shape shape = step.outputs[0].shape();
  shape.insert(shape.begin(), steps);
  std::vector<Tensor> results{Tensor(step.outputs[0].dtype(), shape)};
  auto next_result = results[0].mutable_bytes().begin();
  for (std::size_t s = 0; s < states.size(); ++s) give(sequences.size() + s, states[s].bytes());
  for (int64_t i = 0; i < steps; ++i) {
    for (std::size_t s = 0; s < sequences.size(); ++s) {
      const std::size_t row = bytes_of(step.inputs[s]).size();
      give(s, sequences[s].bytes().subspan(i * row, row));
    }
    for (const Prepared& each : program) each.compute({each.operands, each.result});
    next_result = std::ranges::copy(bytes_of(step.outputs[0]), next_result).out;
    for (std::size_t s = 0; s < states.size(); ++s) give(sequences.size() + s, bytes_of(step.outputs[1 + s]));
  }
  for (std::size_t s = 0; s < states.size(); ++s) results.push_back(tensors.at(step.inputs[sequences.size() + s]));
  return results;
}

}  // namespace anybatch
