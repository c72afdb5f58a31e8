#include "cuda/lane.hpp"

#include <algorithm>

#include "base/error.hpp"

namespace anybatch::cuda {
namespace {

constexpr std::size_t most_graphs = 32;

}  // namespace

Layout::Layout(const Plan& plan, int64_t batch) : batch(batch), offsets(plan.buffers.size(), 0) {
  const auto take = [&](int64_t size) { return std::exchange(bytes, bytes + round_up(size, buffer_alignment)); };
  const auto place = [&](const std::vector<int>& buffers) {
    for (const int number : buffers)
      offsets[number] = take(plan.buffers[number].bytes() * (plan.buffers[number].shared ? 1 : batch));
  };
  place(plan.inputs);
  error_word = take(sizeof(std::uint64_t));
  place(plan.outputs);
  staged_bytes = bytes;
  const int64_t arena = take(plan.arena_bytes * batch);
  for (std::size_t number = 0; number < offsets.size(); ++number) {
    if (plan.buffers[number].role == Buffer::Role::scratch)
      offsets[number] = arena + plan.buffers[number].arena_offset * batch;
  }
}

void Lane::reserve(int64_t bytes, int64_t staged_bytes) {
  // The old memory goes first, so that old and new never have to fit together.
  if (bytes > memory_.size()) {
    graphs_.clear();
    memory_ = {};
    memory_ = DeviceMemory(device_, bytes);
  }
  if (staged_bytes > std::ssize(staging())) {
    staging_ = {};
    staging_ = PinnedMemory(device_, staged_bytes);
  }
}

const Handle& Lane::graph(std::uint64_t program, int64_t batch, const std::function<void()>& enqueue) {
  const auto known = std::ranges::find_if(
      graphs_, [&](const Graph& graph) { return graph.program == program && graph.batch == batch; });
  if (known != graphs_.end()) {
    graphs_.splice(graphs_.begin(), graphs_, known);
  } else {
    graphs_.push_front({program, batch, stream_.capture(enqueue)});
    if (graphs_.size() > most_graphs) graphs_.pop_back();
  }
  return graphs_.front().handle;
}

std::shared_ptr<Lane> LanePool::borrow() {
  std::unique_ptr<Lane> lane;
  if (const std::lock_guard lock(mutex_); !idle_.empty()) {
    lane = std::move(idle_.back());
    idle_.pop_back();
  }
  if (!lane) lane = std::make_unique<Lane>(device_);
  return {lane.release(), [this, exceptions = std::uncaught_exceptions()](Lane* borrowed) {
            std::unique_ptr<Lane> returned(borrowed);
            if (std::uncaught_exceptions() > exceptions) return;  // Its run failed, and may have left work in flight.
            const std::lock_guard lock(mutex_);
            idle_.push_back(std::move(returned));
          }};
}

void LanePool::free_idle_lanes() {
  const std::lock_guard lock(mutex_);
  idle_.clear();
}

}  // namespace anybatch::cuda
