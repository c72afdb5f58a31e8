#include "run/host_steps.hpp"

#include <algorithm>
#include <numeric>
#include <utility>

#include "base/error.hpp"
#include "base/rows.hpp"
#include "base/system/threads.hpp"
#include "onnx/stages/host_step.hpp"

namespace anybatch::engine {
namespace {

/// Each host step that waits for a loop holds a frame of the whole model.
constexpr std::size_t most_steps_at_once = 1024;

/// Runs the steps in parallel, and the loops that they come to together. `tensors` has, for each, its stage's inputs
/// and then its outputs.
void take_steps(std::span<TakenStep> steps, std::span<const std::vector<Tensor>> tensors, const LoopRunner& run_loops) {
  std::vector<std::unique_ptr<onnx::HostRun>> runs(steps.size());
  std::vector<onnx::NestedCall*> loops(steps.size());
  const auto advance = [&](std::size_t i) {
    const Staged& after = *steps[i].after;
    const std::span own(tensors[i]);
    const std::size_t inputs = after.group->inputs.size();
    try {
      if (!runs[i])
        runs[i] = std::make_unique<onnx::HostRun>(after.compiled->stage, own.first(inputs), own.subspan(inputs));
      loops[i] = runs[i]->advance();
      if (loops[i] == nullptr) steps[i].step = std::exchange(runs[i], nullptr)->finish();
    } catch (const IndexError& error) {
      throw IndexError(error.node, steps[i].call);
    } catch (const Error& error) {
      throw error.within(fmt::format("sample {}", steps[i].call));
    }
  };
  std::vector<std::size_t> unfinished(steps.size());
  std::iota(unfinished.begin(), unfinished.end(), 0);
  while (true) {
    parallel_for(std::ssize(unfinished), [&](int64_t i) { advance(unfinished[i]); });
    std::erase_if(unfinished, [&](std::size_t i) { return loops[i] == nullptr; });
    std::vector<Looper> loopers;
    loopers.reserve(unfinished.size());
    for (const std::size_t i : unfinished) loopers.push_back({steps[i].call, loops[i], steps[i].after->compiled.get()});
    if (loopers.empty() || !run_loops(loopers)) return;
    for (const std::size_t i : unfinished)
      runs[i]->fetch([&](const Tensor& tensor) { return steps[i].after->group->gpu.moved_to(Memory::host, tensor); });
  }
}

Group group_of(std::span<const TakenStep* const> members) {
  Group group{.gpu = members.front()->after->group->gpu};
  for (const TakenStep* member : members) group.calls.push_back(member->call);
  for (std::size_t i = 0; i < members.front()->step.next_inputs.size(); ++i) {
    std::vector<Tensor> tensors;
    for (const TakenStep* member : members) tensors.push_back(member->step.next_inputs[i]);
    group.signature.push_back({{tensors.front().dtype(), tensors.front().shape()}});
    group.inputs.push_back(group.gpu.stacked(tensors));
  }
  return group;
}

}  // namespace

bool is_of_use(const Staged& staged, int64_t call) {
  return !staged.compiled->stage.gives_counts || row(staged.outputs.back(), call).values<int64_t>().front() != 0;
}

Tensor output_of_call(const Staged& staged, std::size_t output, int64_t call) {
  Tensor whole = row(staged.outputs.at(output), call);
  Shape shape = whole.shape();
  for (const onnx::Stage::Cut& cut : staged.compiled->stage.cuts) {
    if (cut.output != output) continue;
    const int64_t count = row(staged.outputs.back(), call).values<int64_t>()[cut.count];
    ensure(count >= 0 && count <= shape[cut.axis], "a count lies within its bound");
    shape[cut.axis] = count;
    if (cut.axis == 0 && is_on_gpu(whole))
      whole =
          count > 0 ? staged.group->gpu.moved_to(Memory::host, rows(whole, 0, count)) : Tensor(whole.dtype(), shape);
  }
  return with_shape(whole, shape);
}

std::vector<TakenStep> run_host_steps(std::span<const Staged> staged, const LoopRunner& run_loops) {
  std::vector<TakenStep> steps;
  std::vector<std::vector<Tensor>> tensors;
  for (const Staged& each : staged) {
    const Group& group = *each.group;
    std::vector<Tensor> inputs = group.inputs;
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      if (each.compiled->stage.is_read_on_host.at(i)) inputs[i] = group.gpu.moved_to(Memory::host, inputs[i]);
    }
    for (int64_t call = 0; call < std::ssize(group.calls); ++call) {
      if (!is_of_use(each, call)) continue;
      steps.push_back({group.calls[call], &each});
      std::vector<Tensor>& own = tensors.emplace_back();
      for (std::size_t i = 0; i < inputs.size(); ++i)
        own.push_back(row(inputs[i], group.signature[i].shared ? 0 : call));
      for (std::size_t i = 0; i < each.outputs.size(); ++i) own.push_back(output_of_call(each, i, call));
    }
  }
  for (std::size_t first = 0; first < steps.size(); first += most_steps_at_once) {
    const std::size_t count = std::min(most_steps_at_once, steps.size() - first);
    take_steps(std::span(steps).subspan(first, count), std::span(tensors).subspan(first, count), run_loops);
  }
  std::ranges::sort(steps, {}, &TakenStep::call);
  return steps;
}

std::pair<std::vector<Group>, std::vector<const TakenStep*>> next_groups(std::span<const TakenStep> steps) {
  std::map<std::pair<std::string_view, Shape>, std::size_t> places;
  std::vector<std::vector<const TakenStep*>> alike;
  for (const TakenStep& each : steps) {
    if (!each.step.rest) continue;
    const auto [place, is_new] = places.try_emplace({each.step.pattern, each.step.counts}, alike.size());
    (is_new ? alike.emplace_back() : alike[place->second]).push_back(&each);
  }
  std::pair<std::vector<Group>, std::vector<const TakenStep*>> next;
  for (const std::vector<const TakenStep*>& members : alike) {
    next.first.push_back(group_of(members));
    next.second.push_back(members.front());
  }
  return next;
}

}  // namespace anybatch::engine
