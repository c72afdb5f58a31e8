#include "cuda/program.hpp"

#include <algorithm>
#include <cmath>

namespace anybatch::cuda {

const Program::Choice& Program::Step::choice_for(int64_t batch) const {
  return *std::ranges::min_element(choices, {}, [&](const Choice& choice) {
    return std::abs(std::log(static_cast<double>(choice.batch) / static_cast<double>(batch)));
  });
}

Launcher::Launcher(const Program& program, const Layout& layout, const Lane& lane)
    : program_(program), layout_(layout), lane_(lane) {
  for (std::size_t buffer = 0; buffer < layout.offsets.size(); ++buffer) {
    buffers_.push_back(program.constants[buffer] ? program.constants[buffer]->address()
                                                 : lane.address() + layout.offsets[buffer]);
  }
}

void Launcher::launch(std::size_t kernel) const {
  const Program::Choice& choice = program_.steps[kernel].choice_for(layout_.batch);
  launch(kernel, choice.variant, choice.function);
}

void Launcher::launch(std::size_t kernel, const Variant& variant, const Function& function) const {
  lane_.stream().launch(function,
                        variant.launch({layout_.batch, &buffers_, program_.steps[kernel].weights->address(),
                                        lane_.address() + layout_.error_word, static_cast<std::uint32_t>(kernel)}));
}

double Launcher::time(std::size_t kernel, const Variant& variant, const Function& function) const {
  constexpr int launches = 8;  // In a row, so that the start of the graph does not count for much.
  constexpr int replays = 4;
  const Stream& stream = lane_.stream();
  const Handle graph = stream.capture([&] {
    for (int i = 0; i < launches; ++i) launch(kernel, variant, function);
  });
  return std::ranges::min(stream.time(replays, [&](int) { stream.replay(graph); })) / launches;
}

}  // namespace anybatch::cuda
