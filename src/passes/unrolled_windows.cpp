// A CPU reduces the window of one pixel at a time, and with so few terms that is mostly overhead. Written out as a sum
// of loads, a pool is elementwise work, which takes many pixels at once.
#include <algorithm>

#include "graph/element.hpp"
#include "passes/passes.hpp"

namespace anybatch {
namespace {

constexpr int64_t most_taps = 32;

bool is_reduction(const Step& step) { return std::holds_alternative<step::Reduce>(step.action); }

/// Whether a nest adds up small windows of one tensor, which may be padded, over an image.
bool pools_sums(const LoopNest& nest) {
  const auto sum = std::ranges::find_if(nest.steps, is_reduction);
  if (sum == nest.steps.end() || nest.outer_loops() < 2 || std::ranges::count_if(nest.steps, is_reduction) > 1)
    return false;
  const Size taps = element_count(Sizes(nest.loops.begin() + nest.outer_loops(), nest.loops.end()));
  if (taps.is_free() || taps > most_taps || sum->dtype != DType::f32 ||
      std::get<step::Reduce>(sum->action).function != ReduceOp::sum || !identical(nest.store.at.strides.back(), 0)) {
    return false;
  }
  const Step* term = &nest.steps[sum->operands[0]];
  if (term->action == decltype(Step::action)(ScalarOp::select)) term = &nest.steps[term->operands[1]];
  const auto* load = std::get_if<step::Load>(&term->action);
  if (load == nullptr || !term->operands.empty()) return false;
  // A plain sum along one axis is no window: its terms lie in a row, and are best added there.
  const Sizes& strides = load->from.at.strides;
  const auto is_last_tap = [&](Size stride) { return identical(stride, strides.back()); };
  return nest.inner_loops > 1 || !load->guards.empty() || std::ranges::count_if(strides, is_last_tap) > 1;
}

/// Makes `at` a position in the outer loops alone, at iteration number `tap` of the inner ones.
void fix_inner_loops(Affine& at, const LoopNest& nest, int64_t tap) {
  for (auto loop = std::ssize(nest.loops) - 1; loop >= nest.outer_loops(); tap /= nest.loops[loop--].number()) {
    at.offset += at.strides.back() * (tap % nest.loops[loop].number());
    at.strides.pop_back();
  }
}

LoopNest unrolled(const LoopNest& nest) {
  NestWriter writer(Sizes(nest.loops.begin(), nest.loops.begin() + nest.outer_loops()), 0);
  std::vector<int> numbers(nest.steps.size());
  const auto write_steps = [&](std::ptrdiff_t first, std::ptrdiff_t last, int64_t tap) {
    for (std::ptrdiff_t i = first; i < last; ++i) {
      Step step = nest.steps[i];
      for (int& operand : step.operands) operand = numbers[operand];
      auto* load = std::get_if<step::Load>(&step.action);
      if (load != nullptr) fix_inner_loops(load->from.at, nest, tap);
      if (auto* inside = std::get_if<step::Inside>(&step.action); inside != nullptr || load != nullptr) {
        for (Bound& bound : load != nullptr ? load->guards : inside->bounds) fix_inner_loops(bound.position, nest, tap);
      }
      numbers[i] = writer.add(std::move(step));
    }
  };
  const auto sum = std::ranges::find_if(nest.steps, is_reduction) - nest.steps.begin();
  const int64_t taps = element_count(Sizes(nest.loops.begin() + nest.outer_loops(), nest.loops.end()));
  // Every `step`-th tap from `first` on, in the tree that a reduction along one axis would add them in.
  const auto total = [&](const auto& self, int64_t first, int64_t step) -> int {
    if (first + step >= taps) {
      write_steps(0, sum, first);
      return numbers[nest.steps[sum].operands[0]];
    }
    return writer.add({ScalarOp::add, DType::f32, {self(self, first, 2 * step), self(self, first + step, 2 * step)}});
  };
  numbers[sum] = total(total, 0, 1);
  write_steps(sum + 1, std::ssize(nest.steps), 0);
  Access store = nest.store;
  fix_inner_loops(store.at, nest, 0);
  LoopNest result = writer.finish(numbers.back(), store);
  result.overflow_check = nest.overflow_check;
  return result;
}

}  // namespace

Plan with_windows_unrolled(Plan plan) {
  for (Kernel& kernel : plan.kernels) {
    auto* nest = std::get_if<LoopNest>(&kernel.work);
    if (nest != nullptr && pools_sums(*nest)) *nest = unrolled(*nest);
  }
  return plan;
}

}  // namespace anybatch
