// Arithmetic outside products is always f32; only buffers are f16. A buffer stays f32 if it is a residual stream that
// feeds a norm, if it feeds a softmax or an output, or if it is computed from large constants. Of bf16, which has few
// bits, only the products' operands are stored.
#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <ranges>

#include "builder/build.hpp"
#include "passes/passes.hpp"

namespace anybatch {
namespace {

/// The one 16-bit format that a plan stores.
Arithmetic half_format(const Plan& plan) {
  return std::ranges::count(plan.kernels, Arithmetic::f16, float_arithmetic) > 0 ? Arithmetic::f16 : Arithmetic::bf16;
}

bool is_op(const Step& step, ScalarOp op) { return step.action == decltype(Step::action)(op); }

bool is_tiny(double x) { return x != 0 && std::abs(x) < smallest_normal_f16; }

/// A norm takes off what its input's elements have in common, so a larger bias would cost it too many digits.
constexpr double largest_bias_before_norm = 16;

/// Little is saved by rounding a small buffer, such as the state of an unrolled recurrence. A free length counts as 1,
/// so that a lone token is rounded as a padded one is, but the pixels of a picture are many.
bool is_large(Size elements) {
  constexpr int64_t largest_state = 1 << 14;
  constexpr int64_t longest_sequence = 1 << 20;
  const int64_t each = known_divisor(elements);
  return each > largest_state || tends_to_exceed(elements, each * longest_sequence);
}

bool has_constant_above(double limit, const LoopNest& nest, const Plan& plan) {
  return std::ranges::any_of(nest.steps, [&](const Step& step) {
    if (const auto* number = std::get_if<Literal>(&step.action)) return std::abs(number->real) > limit;
    const auto* load = std::get_if<step::Load>(&step.action);
    if (load == nullptr || step.dtype != DType::f32) return false;
    const Buffer& buffer = plan.buffers[load->from.buffer];
    return buffer.role == Buffer::Role::constant &&
           std::ranges::any_of(buffer.constant.values<float>(), [&](float x) { return std::abs(x) > limit; });
  });
}

/// Whether a nest keeps the magnitude of its accumulators and f16 values: it only adds, scales and clips them, by
/// modest constants, or by f32 buffers that `may_be_wide`.
template <class Test>
bool is_tame(const LoopNest& nest, const Plan& plan, const std::vector<bool>& narrow, Test may_be_wide) {
  return !has_constant_above(largest_f16, nest, plan) && std::ranges::none_of(nest.steps, [&](const Step& step) {
    if (const auto* number = std::get_if<Literal>(&step.action)) return is_tiny(number->real);
    if (const auto* op = std::get_if<ScalarOp>(&step.action)) return *op == ScalarOp::exp || *op == ScalarOp::pow;
    const auto* load = std::get_if<step::Load>(&step.action);
    if (load == nullptr || step.dtype != DType::f32) return false;
    const Buffer& buffer = plan.buffers[load->from.buffer];
    return buffer.role != Buffer::Role::constant && !narrow[load->from.buffer] && !may_be_wide(buffer);
  });
}

bool is_tame(const LoopNest& nest, const Plan& plan, const std::vector<bool>& narrow) {
  return is_tame(nest, plan, narrow, [](const Buffer& /*any*/) { return false; });
}

/// Whether a nest makes a feature map of f16 ones, as a resize does, a gate, or a norm whose statistics are known.
bool maps_narrow_values(const LoopNest& nest, const Plan& plan, const std::vector<bool>& narrow) {
  constexpr int64_t least_repeats = 16;
  const auto is_repeated = [&](const Buffer& buffer) {
    return tends_to_exceed(element_count(nest.loops), buffer.elements * least_repeats - 1);
  };
  return is_tame(nest, plan, narrow, is_repeated) && nest.inner_loops == 0 &&
         std::ranges::any_of(nest.steps, [&](const Step& step) {
           const auto* load = std::get_if<step::Load>(&step.action);
           return load != nullptr && narrow[load->from.buffer] && !is_repeated(plan.buffers[load->from.buffer]);
         });
}

/// Whether the last digits of what a nest reads can decide its result, as those of an angle or a coordinate do.
bool magnifies_errors(const LoopNest& nest) {
  using enum ScalarOp;
  return std::ranges::any_of(nest.steps, [&](const Step& step) {
    const auto* op = std::get_if<ScalarOp>(&step.action);
    if (op == nullptr || nest.steps[step.operands[0]].dtype != DType::f32) return false;
    constexpr std::array smooth{add,  sub,     mul,  div, min,  max,       neg, abs,      less,
                                sqrt, sigmoid, tanh, erf, gelu, gelu_tanh, fma, saturate, e4m3_code};
    return std::ranges::count(smooth, *op) == 0;
  });
}

/// Whether a nest copies f16 values or takes their maxima, which f16 holds exactly.
bool pools_narrow_values(const LoopNest& nest, const std::vector<bool>& narrow) {
  return std::ranges::all_of(nest.steps, [&](const Step& step) {
    return std::visit(
        Overloaded{[&](const step::Load& load) -> bool { return narrow[load.from.buffer]; },
                   [](const step::Reduce& reduce) { return reduce.function == ReduceOp::max; },
                   [&](const Literal& fill) {
                     return fill.real == 0 ||
                            (nest.inner_loops > 0 && fill.real <= std::numeric_limits<float>::lowest());
                   },
                   [](ScalarOp op) { return op == ScalarOp::select; },
                   [](const step::FreeSize& /*size*/) { return false; }, [](const auto& /*bounds*/) { return true; }},
        step.action);
  });
}

/// Whether a nest averages f16 values into a part of a concat, which need not make all the other parts f32.
bool averages_into_concat(const LoopNest& nest, const Plan& plan, const std::vector<bool>& narrow) {
  const Size results = element_count(Sizes(nest.loops.begin(), nest.loops.begin() + nest.outer_loops()));
  return nest.inner_loops > 0 && !identical(results, plan.buffers[nest.store.buffer].elements) &&
         is_op(nest.steps.back(), ScalarOp::div) && is_tame(nest, plan, narrow) &&
         std::ranges::count_if(nest.steps, [](const Step& step) { return !step.operands.empty(); }) == 2;
}

/// Whether a nest reduces computed values, as a variance or a softmax does. Pooling reduces plain or padded loads.
/// A norm that is too long for one kernel does not count: it reads its input three times, and is bound by that.
bool takes_statistics(const LoopNest& nest) {
  const auto centres = [](const Step& step) { return is_op(step, ScalarOp::sub); };
  if (identical(nest.store.at.strides.back(), 0) && std::ranges::any_of(nest.steps, centres)) return false;
  return std::ranges::any_of(nest.steps, [&](const Step& step) {
    if (!std::holds_alternative<step::Reduce>(step.action)) return false;
    const Step* term = &nest.steps[step.operands[0]];
    const bool is_padded = is_op(*term, ScalarOp::select) &&
                           std::holds_alternative<step::Inside>(nest.steps[term->operands[0]].action) &&
                           std::get<step::Reduce>(step.action).function == ReduceOp::sum;
    const auto* op = std::get_if<ScalarOp>(&(is_padded ? nest.steps[term->operands[1]] : *term).action);
    return op != nullptr && *op != ScalarOp::select;
  });
}

/// Whether a nest only scales a buffer and rounds it to FP8, and so needs no more of its bits than an f16 product does.
bool only_encodes(const LoopNest& nest) {
  const auto scales = [](const Step& step) { return step.operands.empty() || is_op(step, ScalarOp::mul); };
  const auto loads = [](const Step& step) { return std::holds_alternative<step::Load>(step.action); };
  return is_op(nest.steps.back(), ScalarOp::e4m3_code) && std::ranges::count_if(nest.steps, loads) == 1 &&
         std::all_of(nest.steps.begin(), nest.steps.end() - 1, scales);
}

/// What the readers of a buffer ask of it.
struct Demand {
  bool is_half_operand = false;
  bool is_exact_operand = false;
  bool is_encoded = false;
  bool feeds_statistics = false;
  bool is_residual = false;  ///< An epilogue reads it, or a kernel whose result feeds statistics too.
  bool needs_digits = false;
  bool is_score = false;  ///< An attention's scores take it in, so it may hold a mask.
  bool reaches_half_product = false;
};

std::vector<Demand> demands_on_buffers(const Plan& plan, Arithmetic format) {
  std::vector<Demand> demands(plan.buffers.size());
  for (const Kernel& kernel : std::views::reverse(plan.kernels)) {
    const LoopNest* nest = nest_of(kernel);
    if (nest == nullptr) demands[buffer_written(kernel)].is_exact_operand = true;
    for (const int buffer : buffers_read(kernel)) {
      demands[buffer].feeds_statistics |= nest != nullptr && takes_statistics(*nest);
      demands[buffer].reaches_half_product |= demands[buffer_written(kernel)].reaches_half_product;
      demands[buffer].is_score |= std::holds_alternative<kernel::Attention>(kernel.work);
      demands[buffer].is_encoded |= std::holds_alternative<LoopNest>(kernel.work) && only_encodes(*nest);
    }
    for (const Step& step : nest != nullptr ? std::span(nest->steps) : std::span<const Step>()) {
      const auto* load = std::get_if<step::Load>(&step.action);
      if (load == nullptr) continue;
      const Demand& result = demands[buffer_written(kernel)];
      Demand& demand = demands[load->from.buffer];
      demand.is_residual |= !std::holds_alternative<LoopNest>(kernel.work) || result.feeds_statistics;
      const bool is_rounded = result.is_half_operand || is_op(nest->steps.back(), ScalarOp::saturate);
      demand.needs_digits |=
          magnifies_errors(*nest) || (!is_rounded && (result.needs_digits || result.is_exact_operand));
    }
    const bool takes_halves = float_arithmetic(kernel) == format;
    for (const int buffer : operand_buffers(kernel)) {
      (takes_halves ? demands[buffer].is_half_operand : demands[buffer].is_exact_operand) = true;
      demands[buffer].reaches_half_product |= takes_halves;
    }
  }
  return demands;
}

/// Whether a kernel's results are no more exact than the format, and are likely to fit it.
bool gives_narrow_results(const Kernel& kernel, Arithmetic format, const Demand& demand, const Plan& plan,
                          const std::vector<bool>& narrow) {
  if (const auto* conv = std::get_if<kernel::Conv>(&kernel.work)) {
    // An integer product's result is rounded only for a norm, which would otherwise wait twice as long for memory.
    const Arithmetic of_integers = demand.feeds_statistics ? Arithmetic::f16 : Arithmetic::f32;
    return float_arithmetic(kernel).value_or(of_integers) == format && is_tame(conv->epilogue, plan, narrow);
  }
  const bool may_lose_digits = !demand.needs_digits && is_large(plan.buffers[buffer_written(kernel)].elements);
  // A product among an attention's biases is as large as the scores. Others are often long sums, which overflow.
  if (const auto* matmul = std::get_if<kernel::MatMul>(&kernel.work))
    return demand.is_score && matmul->arithmetic == format && may_lose_digits &&
           is_tame(matmul->epilogue, plan, narrow);
  const auto* nest = std::get_if<LoopNest>(&kernel.work);
  return nest != nullptr && (pools_narrow_values(*nest, narrow) || averages_into_concat(*nest, plan, narrow) ||
                             (may_lose_digits && !demand.is_score && maps_narrow_values(*nest, plan, narrow)));
}

int append_cast(LoopNest& nest, DType dtype) {
  nest.steps.push_back({ScalarOp::cast, dtype, {static_cast<int>(nest.steps.size()) - 1}});
  return static_cast<int>(nest.steps.size()) - 1;
}

void widen_loads(LoopNest& nest, const std::vector<bool>& narrow, DType half) {
  std::vector<int> numbers;
  for (Step& step : std::exchange(nest.steps, {})) {
    for (int& operand : step.operands) operand = numbers[operand];
    const auto* load = std::get_if<step::Load>(&step.action);
    const bool is_narrow = load != nullptr && narrow[load->from.buffer];
    if (is_narrow) step.dtype = half;
    nest.steps.push_back(std::move(step));
    numbers.push_back(is_narrow ? append_cast(nest, DType::f32) : static_cast<int>(nest.steps.size()) - 1);
  }
}

}  // namespace

std::vector<bool> narrow_buffers(const Plan& plan) {
  const Arithmetic format = half_format(plan);
  const std::vector<Demand> demands = demands_on_buffers(plan, format);
  std::vector<bool> narrow(plan.buffers.size(), false);
  std::vector<bool> has_wide_writer(plan.buffers.size(), false);
  for (const Kernel& kernel : plan.kernels) {
    const int written = buffer_written(kernel);
    const Buffer& buffer = plan.buffers[written];
    const Demand& demand = demands[written];
    if (buffer.role != Buffer::Role::scratch || buffer.dtype != DType::f32 || demand.is_exact_operand) continue;
    const auto* conv = std::get_if<kernel::Conv>(&kernel.work);
    const bool fits = gives_narrow_results(kernel, format, demand, plan, narrow);
    const bool suits_readers =
        !demand.feeds_statistics || (conv != nullptr && !demand.is_residual && !demand.needs_digits &&
                                     !has_constant_above(largest_bias_before_norm, conv->epilogue, plan));
    if (!(fits || demand.is_encoded) || !suits_readers || format == Arithmetic::bf16) has_wide_writer[written] = true;
    narrow[written] = demand.is_half_operand || (!has_wide_writer[written] && demand.reaches_half_product);
  }
  return narrow;
}

Plan with_narrow_storage(Plan plan, const Target& target) {
  const DType half = half_format(plan) == Arithmetic::f16 ? DType::f16 : DType::bf16;
  if (half == DType::bf16 && !target.stores_half) return plan;
  const std::vector<bool> narrow = narrow_buffers(plan);
  if (half == DType::f16) plan = with_overflow_checks(std::move(plan), narrow);
  for (Kernel& kernel : plan.kernels) {
    LoopNest* nest = nest_of(kernel);
    if (nest == nullptr) continue;
    if (target.stores_half) widen_loads(*nest, narrow, half);
    auto* attention = std::get_if<kernel::Attention>(&kernel.work);
    if (target.stores_half && attention != nullptr) widen_loads(attention->scores.epilogue, narrow, half);
    if (narrow[nest->store.buffer]) {
      append_cast(*nest, half);
      plan.buffers[nest->store.buffer].dtype = target.stores_half ? half : DType::f32;
      if (!target.stores_half) append_cast(*nest, DType::f32);
    }
    auto* conv = std::get_if<kernel::Conv>(&kernel.work);
    if (conv != nullptr && float_arithmetic(kernel) == Arithmetic::f16 && !target.stores_half) {
      conv->weights = *cast(cast(constant(conv->weights), DType::f16), DType::f32).constant();
    }
  }
  return plan;
}

}  // namespace anybatch
