#include "cuda/execute/submission.hpp"

#include <algorithm>
#include <cstring>

#include "base/system/threads.hpp"

namespace anybatch::cuda {
namespace {

constexpr std::uint64_t no_error = ~std::uint64_t{0};

/// One core's memcpy is slower than PCIe.
void copy_in_parallel(std::byte* to, const std::byte* from, int64_t bytes) {
  constexpr int64_t piece = int64_t{1} << 20;
  parallel_for(ceil_div(bytes, piece),
               [&](int64_t i) { std::memcpy(to + i * piece, from + i * piece, std::min(piece, bytes - i * piece)); });
}

}  // namespace

bool Submission::Crossing::in_place() const {
  return memory == Memory::gpu && bytes > 0 && address_of(outside) % buffer_alignment == 0;
}

Submission::Submission(const TunedPlan& tuned, const Bindings& bindings, int64_t first, int64_t count,
                       Workspace& workspace, Stream stream)
    : tuned_(tuned), first_(first), layout_(tuned.plan, count), workspace_(workspace), stream_(std::move(stream)) {
  const Plan& plan = tuned.plan;
  const auto crossing = [&](int number, const auto& port) {
    const Buffer& buffer = plan.buffers[number];
    const int64_t bytes = buffer.bytes();
    return Crossing{number, const_cast<std::byte*>(port.data) + (buffer.shared ? 0 : first * bytes), port.memory,
                    layout_.offsets[number], bytes * (buffer.shared ? 1 : count)};
  };
  for (std::size_t i = 0; i < plan.inputs.size(); ++i) inputs_.push_back(crossing(plan.inputs[i], bindings.inputs[i]));
  if (tuned.checks_indices) {
    error_word_ = std::make_unique<std::uint64_t>(no_error);
    const Crossing word{-1, reinterpret_cast<std::byte*>(error_word_.get()), Memory::host, layout_.error_word,
                        sizeof no_error};
    inputs_.push_back(word);
    outputs_.push_back(word);
  }
  for (std::size_t i = 0; i < plan.outputs.size(); ++i) {
    outputs_.push_back(crossing(plan.outputs[i], bindings.outputs[i]));
  }
  failed_checks_ = bindings.failed_checks;
  const bool awaits_checks = tuned.report && (!bindings.may_check_later || tuned.report->spoiled_outputs.empty());
  is_awaited_ = awaits_checks || std::ranges::count(inputs_, Memory::host, &Crossing::memory) > 0 ||
                std::ranges::count(outputs_, Memory::host, &Crossing::memory) > 0;
}

void Submission::copy(std::span<const Crossing> crossings, Way way) const {
  for (auto at = crossings.begin(); at != crossings.end(); ++at) {
    if (at->in_place()) continue;
    const int64_t begin = at->offset;
    const bool staged = at->memory == Memory::host;
    const Address outside = address_of(staged ? workspace_.staging().data() + begin : at->outside);
    // Host tensors that are adjacent in the pinned memory share one copy.
    while (staged && at + 1 != crossings.end() && at[1].memory == Memory::host) ++at;
    const Address inside = workspace_.address() + begin;
    stream_.copy(way == Way::in ? inside : outside, way == Way::in ? outside : inside, at->offset + at->bytes - begin);
  }
}

void Submission::start() const {
  Launcher launcher(tuned_, layout_, workspace_);
  for (const std::vector<Crossing>* crossings : {&inputs_, &outputs_}) {
    for (const Crossing& each : *crossings) {
      if (each.in_place()) launcher.move(each.buffer, address_of(each.outside));
    }
  }
  for (const Crossing& input : inputs_) {
    if (input.memory == Memory::host)
      copy_in_parallel(workspace_.staging().data() + input.offset, input.outside, input.bytes);
  }
  workspace_.take_up_on(stream_);
  copy(inputs_, Way::in);
  launcher.replay(stream_, is_awaited_);
  copy(outputs_, Way::out);
}

void Submission::finish() const {
  if (!is_awaited_) return workspace_.leave_on(stream_);
  stream_.wait();
  for (int64_t sample = 0; tuned_.report && sample < layout_.batch; ++sample) {
    const std::optional<int> failed = take_failed_check(workspace_.report()[sample]);
    if (failed && !failed_checks_.empty()) failed_checks_[first_ + sample] = failed;
  }
  for (const Crossing& output : outputs_) {
    if (output.memory == Memory::host)
      copy_in_parallel(output.outside, workspace_.staging().data() + output.offset, output.bytes);
    if (!error_word_ || *error_word_ == no_error) continue;
    throw IndexError(tuned_.plan.kernels.at(*error_word_ >> 32).checks_indices_of,
                     first_ + static_cast<std::uint32_t>(*error_word_));
  }
}

}  // namespace anybatch::cuda
