#include "cuda/program.hpp"

#include <algorithm>
#include <atomic>
#include <cmath>

namespace anybatch::cuda {

Program::Program(Plan planned) : plan(std::move(planned)) {
  static std::atomic<std::uint64_t> next_id = 0;
  id = next_id++;
  for (std::size_t i = 0; i < plan.kernels.size(); ++i) {
    std::vector<int> touched = buffers_read(plan.kernels[i]);
    touched.push_back(buffer_written(plan.kernels[i]));
    for (const int buffer : touched) {
      const Buffer::Role role = plan.buffers[buffer].role;
      if (role == Buffer::Role::input || role == Buffer::Role::output) users[buffer].push_back(i);
    }
    checks_indices = checks_indices || !plan.kernels[i].checks_indices_of.empty();
  }
}

const Program::Choice& Program::Step::choice_for(int64_t batch) const {
  return *std::ranges::min_element(choices, {}, [&](const Choice& choice) {
    return std::abs(std::log(static_cast<double>(choice.batch) / static_cast<double>(batch)));
  });
}

Launcher::Launcher(const Program& program, const Layout& layout, Lane& lane)
    : program_(program), layout_(layout), lane_(lane) {
  for (std::size_t buffer = 0; buffer < layout.offsets.size(); ++buffer) {
    buffers_.push_back(program.constants[buffer] ? program.constants[buffer]->address()
                                                 : lane.address() + layout.offsets[buffer]);
  }
}

KernelCall Launcher::call_of(std::size_t kernel) const {
  const Program::Choice& choice = program_.steps[kernel].choice_for(layout_.batch);
  return call_of(kernel, choice.variant, choice.function);
}

KernelCall Launcher::call_of(std::size_t kernel, const Variant& variant, const Function& function) const {
  return {function, variant.launch({layout_.batch, &buffers_, program_.steps[kernel].weights->address(),
                                    lane_.address() + layout_.error_word, static_cast<std::uint32_t>(kernel)})};
}

Recording Launcher::record() const {
  std::vector<KernelCall> calls;
  calls.reserve(program_.steps.size());
  for (std::size_t kernel = 0; kernel < program_.steps.size(); ++kernel) calls.push_back(call_of(kernel));
  return {program_.id, layout_.batch, lane_.stream().capture(calls), buffers_};
}

void Launcher::replay(const Stream& stream) const {
  Recording* known = lane_.find(program_.id, layout_.batch);
  Recording& recording = known != nullptr ? *known : lane_.add(record());
  for (const auto& [buffer, kernels] : program_.users) {
    if (std::exchange(recording.buffers[buffer], buffers_[buffer]) == buffers_[buffer]) continue;
    for (const std::size_t kernel : kernels) recording.graph.replace(kernel, call_of(kernel));
  }
  stream.replay(recording.graph);
}

double Launcher::time(std::size_t kernel, const Variant& variant, const Function& function) const {
  constexpr int launches = 8;  // In a row, so that the start of the graph does not count for much.
  constexpr int replays = 4;
  const Stream& stream = lane_.stream();
  lane_.take_up_on(stream);
  const CudaGraph graph = stream.capture(std::vector(launches, call_of(kernel, variant, function)));
  return std::ranges::min(stream.time(replays, [&](int) { stream.replay(graph); })) / launches;
}

}  // namespace anybatch::cuda
