#include "plan/plan.hpp"

#include <algorithm>
#include <array>
#include <set>

#include "base/error.hpp"
#include "base/rows.hpp"
#include "plan/backend.hpp"

#include "graph/lazy_tensor.hpp"

namespace anybatch {
namespace {

const kernel::Ordered* as_recurrence(const Kernel& kernel) {
  const auto* ordered = std::get_if<kernel::Ordered>(&kernel.work);
  return ordered != nullptr && std::holds_alternative<op::Recurrence>(ordered->op) ? ordered : nullptr;
}

}  // namespace

IndexError::IndexError(const std::string& node, int64_t sample)
    : Error(ErrorKind::bad_input, fmt::format("node '{}': an index is out of range in sample {}", node, sample),
            "check the values of the inputs that serve as indices, such as token ids"),
      node(node),
      sample(sample) {}

const LoopNest* nest_of(const Kernel& kernel) {
  return std::visit(Overloaded{[](const LoopNest& nest) { return &nest; },
                               [](const kernel::Ordered&) -> const LoopNest* { return nullptr; },
                               [](const kernel::Attention& attention) { return &attention.mix.epilogue; },
                               [](const auto& product) { return &product.epilogue; }},
                    kernel.work);
}

LoopNest* nest_of(Kernel& kernel) { return const_cast<LoopNest*>(nest_of(std::as_const(kernel))); }

std::vector<int> operand_buffers(const Kernel& kernel) {
  return std::visit(
      Overloaded{[](const LoopNest&) { return std::vector<int>{}; },
                 [](const kernel::Conv& conv) { return std::vector{conv.input.buffer}; },
                 [](const kernel::MatMul& matmul) {
                   return std::vector{matmul.a.buffer, matmul.b.buffer};
                 },
                 [](const kernel::Attention& attention) {
                   return std::vector{attention.scores.a.buffer, attention.scores.b.buffer, attention.mix.b.buffer};
                 },
                 [](const kernel::Ordered& ordered) { return ordered.operands; }},
      kernel.work);
}

std::vector<int> buffers_read(const Kernel& kernel) {
  std::vector<int> buffers;
  const auto note = [&](int buffer) {
    if (std::ranges::count(buffers, buffer) == 0) buffers.push_back(buffer);
  };
  std::ranges::for_each(operand_buffers(kernel), note);
  const auto note_loads = [&](const LoopNest& nest) {
    for (const Step& step : nest.steps) {
      if (const auto* load = std::get_if<step::Load>(&step.action)) note(load->from.buffer);
    }
  };
  if (const auto* attention = std::get_if<kernel::Attention>(&kernel.work)) {
    note_loads(attention->scores.epilogue);
    if (attention->tile_kinds) note(attention->tile_kinds->buffer);
  }
  if (const LoopNest* nest = nest_of(kernel)) note_loads(*nest);
  return buffers;
}

int buffer_written(const Kernel& kernel) {
  const LoopNest* nest = nest_of(kernel);
  return nest != nullptr ? nest->store.buffer : std::get<kernel::Ordered>(kernel.work).result;
}

std::vector<int> count_readers(const Plan& plan) {
  std::vector<int> counts(plan.buffers.size());
  for (const Kernel& kernel : plan.kernels) {
    for (const int buffer : buffers_read(kernel)) ++counts[buffer];
  }
  return counts;
}

std::optional<Arithmetic> float_arithmetic(const Kernel& kernel) {
  if (const auto* attention = std::get_if<kernel::Attention>(&kernel.work)) return attention->mix.arithmetic;
  if (const auto* matmul = std::get_if<kernel::MatMul>(&kernel.work)) return matmul->arithmetic;
  if (as_recurrence(kernel) != nullptr) return Arithmetic::f32;
  const auto* conv = std::get_if<kernel::Conv>(&kernel.work);
  if (conv == nullptr || conv->weights.dtype() == DType::i8) return std::nullopt;
  return conv->geometry.arithmetic;
}

Size multiply_adds(const Kernel& kernel) {
  if (const auto* conv = std::get_if<kernel::Conv>(&kernel.work))
    return element_count(conv->result) * element_count(without_axis(conv->weights.shape(), 0));
  if (const kernel::Ordered* layer = as_recurrence(kernel))
    return element_count(layer->operand_types[0].shape) * layer->operand_types[2].shape.back();
  const auto of = [](const kernel::MatMul& matmul) { return element_count(matmul.epilogue.loops) * matmul.depth; };
  if (const auto* attention = std::get_if<kernel::Attention>(&kernel.work))
    return of(attention->scores) + of(attention->mix);
  const auto* matmul = std::get_if<kernel::MatMul>(&kernel.work);
  return matmul != nullptr ? of(*matmul) : Size();
}

std::string summary_of(const Kernel& kernel) {
  const auto describe_conv = [](const kernel::Conv& conv) {
    const Shape& filter = conv.weights.shape();
    const int64_t groups = conv.geometry.groups;
    const std::string_view grouping = groups == conv.image[3] ? "depthwise " : "grouped ";
    return fmt::format("{}conv {}x{} {}>{}", groups > 1 ? grouping : "", filter[1], filter[2], conv.image[3],
                       conv.result[3]);
  };
  const auto describe_ordered = [](const kernel::Ordered& ordered) {
    if (is_composite(ordered.op)) return "softmax " + to_string(ordered.operand_types[0].shape);
    if (std::holds_alternative<op::TopK>(ordered.op)) return std::string("top-k");
    if (std::holds_alternative<op::Nms>(ordered.op)) return std::string("nms");
    if (std::holds_alternative<op::Recurrence>(ordered.op))
      return "recurrence " + to_string(ordered.operand_types[0].shape);
    return std::string(std::holds_alternative<op::Scan>(ordered.op) ? "scan" : "scatter");
  };
  return std::visit(
      Overloaded{describe_conv, describe_ordered,
                 [](const kernel::Attention& attention) {
                   return fmt::format("attention {} over {}", to_string(attention.mix.epilogue.loops),
                                      attention.mix.depth);
                 },
                 [](const LoopNest& nest) {
                   return fmt::format("{} {}", nest.inner_loops > 0 ? "reduce" : "map", to_string(nest.loops));
                 },
                 [](const kernel::MatMul& matmul) {
                   return fmt::format("matmul {} over {}", to_string(matmul.epilogue.loops), matmul.depth);
                 }},
      kernel.work);
}

std::string precision_of(const Plan& plan, const Kernel& kernel) {
  static constexpr std::array names{"fp32", "tf32", "fp16", "bf16"};
  if (!kernel.imitates.empty()) return kernel.imitates;
  const auto* conv = std::get_if<kernel::Conv>(&kernel.work);
  if (conv != nullptr && is_byte(conv->weights.dtype())) return conv->weights.dtype() == DType::i8 ? "int8" : "fp8";
  if (const auto arithmetic = float_arithmetic(kernel)) return names.at(static_cast<std::size_t>(*arithmetic));
  return std::string(name_of(plan.buffers[buffer_written(kernel)].dtype));
}

int64_t weight_bytes(const Plan& plan) {
  const auto bytes_of = [](const LazyTensor& weights) {
    const LazyTensor::Recipe& recipe = weights.recipe();
    const auto width = static_cast<int64_t>(size_of(recipe.halves ? recipe.halves->dtype() : weights.dtype()));
    return recipe.codes ? recipe.codes->bytes() : element_count(weights.shape()) * width;
  };
  // By content, since each use of a tied weight may have folded into a copy of its own.
  std::set<std::pair<std::size_t, std::string_view>> seen;
  int64_t bytes = 0;
  const auto count = [&](const Tensor& weights, DType stored) {
    const std::string_view content(reinterpret_cast<const char*>(weights.bytes().data()), weights.bytes().size());
    if (seen.emplace(size_of(stored), content).second) bytes += weights.size() * static_cast<int64_t>(size_of(stored));
  };
  for (const Buffer& buffer : plan.buffers) {
    if (buffer.role == Buffer::Role::constant) count(buffer.constant, buffer.dtype);
  }
  for (const Kernel& kernel : plan.kernels) {
    const auto* conv = std::get_if<kernel::Conv>(&kernel.work);
    if (conv == nullptr) continue;
    count(conv->weights, plan.buffers[conv->input.buffer].dtype);
    const LazyTensor* lazy = conv->lazy_weights.get();
    if (lazy != nullptr && seen.emplace(0, lazy->recipe().name).second) bytes += bytes_of(*lazy);
  }
  return bytes;
}

int64_t bytes_per_sample(const Plan& plan) {
  int64_t bytes = plan.arena_bytes;
  for (const Buffer& buffer : plan.buffers) {
    if (buffer.role != Buffer::Role::scratch && !buffer.shared) bytes += round_up(buffer.bytes(), buffer_alignment);
  }
  return bytes;
}

std::string to_string(const Plan& plan) {
  static constexpr std::array roles{"input", "output", "constant", "scratch", "table"};
  std::string text;
  for (std::size_t i = 0; i < plan.buffers.size(); ++i) {
    const Buffer& buffer = plan.buffers[i];
    const bool is_placed = buffer.role == Buffer::Role::scratch && plan.arena_bytes > 0;
    text += fmt::format("b{}: {}, {} x {}{}\n", i, roles.at(static_cast<std::size_t>(buffer.role)), buffer.elements,
                        name_of(buffer.dtype), is_placed ? fmt::format(" at {}", buffer.arena_offset) : "");
  }
  for (std::size_t i = 0; i < plan.kernels.size(); ++i) {
    const Kernel& kernel = plan.kernels[i];
    text += fmt::format("kernel {}: {}, {}, of {}", i, summary_of(kernel), precision_of(plan, kernel),
                        kernel.origins.empty() ? "" : kernel.origins.front());
    for (const int buffer : operand_buffers(kernel)) text += fmt::format(" b{}", buffer);
    const LoopNest* nest = nest_of(kernel);
    text += nest != nullptr && nest->overflow_check ? ", checked for overflow\n" : "\n";
    if (const auto* attention = std::get_if<kernel::Attention>(&kernel.work))
      text += to_string(attention->scores.epilogue);
    if (nest != nullptr) text += to_string(*nest);
  }
  return text;
}

}  // namespace anybatch
