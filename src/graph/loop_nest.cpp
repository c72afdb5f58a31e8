#include "graph/loop_nest.hpp"

#include <algorithm>

#include "base/error.hpp"

namespace anybatch {
namespace {

template <class StepType, class AffineType>
void collect_affines(StepType& step, std::vector<AffineType*>& affines) {
  if (auto* load = std::get_if<step::Load>(&step.action)) {
    affines.push_back(&load->from.at);
    for (auto& guard : load->guards) affines.push_back(&guard.position);
  } else if (auto* inside = std::get_if<step::Inside>(&step.action)) {
    for (auto& bound : inside->bounds) affines.push_back(&bound.position);
  }
}

std::string to_string(const Affine& affine) {
  return fmt::format("{} + {}", affine.offset, anybatch::to_string(affine.strides));
}

std::string to_string(const Step& step) {
  return std::visit(
      Overloaded{
          [](const Literal& x) { return is_float(x.dtype) ? fmt::format("{}", x.real) : fmt::format("{}", x.integer); },
          [](ScalarOp op) { return std::string(name_of(op)); },
          [](const step::Load& load) {
            return fmt::format("b{}[{}]{}", load.from.buffer, to_string(load.from.at), load.guards.empty() ? "" : "?");
          },
          [](const step::Inside&) { return std::string("inside"); },
          [](const step::Reduce& reduce) { return fmt::format("reduce {}", name_of(combiner(reduce.function))); },
          [](const step::FreeSize& free) { return anybatch::to_string(free.size); },
          [](const step::Accumulator&) { return std::string("accumulator"); }},
      step.action);
}

}  // namespace

std::vector<bool> varies_along(const LoopNest& nest, int first, int last) {
  std::vector<bool> varies;
  for (const Step& step : nest.steps) {
    const bool reduces = std::holds_alternative<step::Reduce>(step.action);
    std::vector<const Affine*> affines;
    collect_affines(step, affines);
    const auto moves = [&](const Affine* affine) {
      return std::any_of(affine->strides.begin() + first, affine->strides.begin() + last,
                         [](Size s) { return s != 0; });
    };
    varies.push_back(std::holds_alternative<step::Accumulator>(step.action) || std::ranges::any_of(affines, moves) ||
                     std::ranges::any_of(step.operands, [&](int operand) { return varies[operand]; }));
    if (reduces && first >= nest.outer_loops()) varies.back() = false;
  }
  return varies;
}

std::vector<int> steps_needed(const LoopNest& nest, int result, const std::function<bool(int)>& known) {
  std::vector<bool> needed(result + 1, false);
  needed[result] = true;
  std::vector<int> steps;
  for (int i = result; i >= 0; --i) {
    if (!needed[i]) continue;
    steps.push_back(i);
    for (const int operand : nest.steps[i].operands) needed[operand] = needed[operand] || !known(i);
  }
  return {steps.rbegin(), steps.rend()};
}

LoopNest without_unused_steps(LoopNest nest) {
  std::vector<int> numbers(nest.steps.size());
  std::vector<Step> used;
  for (const int i : steps_needed(nest, static_cast<int>(nest.steps.size()) - 1, [](int) { return false; })) {
    numbers[i] = static_cast<int>(used.size());
    for (int& operand : used.emplace_back(std::move(nest.steps[i])).operands) operand = numbers[operand];
  }
  nest.steps = std::move(used);
  return nest;
}

std::vector<Affine*> affines_of(Step& step) {
  std::vector<Affine*> affines;
  collect_affines(step, affines);
  return affines;
}

LoopNest with_fewest_loops(LoopNest nest) {
  std::vector<Affine*> affines{&nest.store.at};
  for (Step& step : nest.steps) collect_affines(step, affines);
  const auto remove = [&](int loop) {
    if (loop >= nest.outer_loops()) --nest.inner_loops;
    nest.loops.erase(nest.loops.begin() + loop);
    for (Affine* affine : affines) affine->strides.erase(affine->strides.begin() + loop);
  };

  for (int loop = static_cast<int>(nest.loops.size()) - 1; loop >= 0; --loop) {
    const int of_its_kind = loop >= nest.outer_loops() ? nest.inner_loops : nest.outer_loops();
    if (nest.loops[loop] == 1 && of_its_kind > 1) remove(loop);
  }
  for (int loop = static_cast<int>(nest.loops.size()) - 1; loop > 0; --loop) {
    const auto continues = [&](const Affine* a) {
      return identical(a->strides[loop - 1], a->strides[loop] * nest.loops[loop]);
    };
    if (loop == nest.outer_loops() || !std::ranges::all_of(affines, continues)) continue;
    nest.loops[loop] *= nest.loops[loop - 1];
    remove(loop - 1);
  }
  return nest;
}

void for_each_size(Affine& affine, const SizeVisitor& visit) {
  visit(affine.offset);
  for (Size& stride : affine.strides) visit(stride);
}

void for_each_size(LoopNest& nest, const SizeVisitor& visit) {
  const auto visit_bounds = [&](std::vector<Bound>& bounds) {
    for (Bound& bound : bounds) {
      for_each_size(bound.position, visit);
      visit(bound.size);
    }
  };
  for (Size& loop : nest.loops) visit(loop);
  for_each_size(nest.store.at, visit);
  for (Step& step : nest.steps) {
    std::visit(Overloaded{[&](step::Load& load) {
                            for_each_size(load.from.at, visit);
                            visit_bounds(load.guards);
                          },
                          [&](step::Inside& inside) { visit_bounds(inside.bounds); },
                          [&](step::FreeSize& free) { visit(free.size); }, [](auto& /*has no sizes*/) {}},
               step.action);
  }
}

std::string to_string(const LoopNest& nest) {
  std::string text = fmt::format("  loops {}, {} inner\n", to_string(nest.loops), nest.inner_loops);
  for (std::size_t i = 0; i < nest.steps.size(); ++i) {
    text += fmt::format("    s{} = {}", i, to_string(nest.steps[i]));
    for (const int operand : nest.steps[i].operands) text += fmt::format(" s{}", operand);
    text += fmt::format(" : {}\n", name_of(nest.steps[i].dtype));
  }
  return text + fmt::format("    store b{}[{}]\n", nest.store.buffer, to_string(nest.store.at));
}

}  // namespace anybatch
