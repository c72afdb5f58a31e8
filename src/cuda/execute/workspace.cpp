#include "cuda/execute/workspace.hpp"

#include <algorithm>
#include <bit>

#include "base/error.hpp"

namespace anybatch::cuda {
namespace {

constexpr std::size_t most_graphs = 32;
constexpr int64_t fewest_check_words = 1024;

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

void Workspace::reserve(int64_t bytes, int64_t staged_bytes) {
  // The old memory goes first, so that old and new never have to fit together.
  if (bytes > memory_.size()) {
    recordings_.clear();
    memory_ = {};
    memory_ = DeviceMemory(device_, bytes);
  }
  if (staged_bytes > std::ssize(staging())) {
    staging_ = {};
    staging_ = PinnedMemory(device_, staged_bytes);
  }
}

void Workspace::reserve_checks(int64_t samples) {
  if (samples <= std::ssize(report())) return;
  const auto bytes =
      static_cast<int64_t>(sizeof(std::uint32_t) * std::bit_ceil<std::uint64_t>(std::max(samples, fewest_check_words)));
  recordings_.clear();
  failed_checks_ = DeviceMemory(device_, bytes);
  report_ = PinnedMemory(device_, bytes);
  std::ranges::fill(report(), 0);
}

void Workspace::leave_on(const Stream& stream) {
  stream.record(last_use_);
  is_left_ = true;
}

void Workspace::take_up_on(const Stream& stream) {
  if (std::exchange(is_left_, false)) stream.follow(last_use_);
}

Recording* Workspace::find(std::uint64_t plan_id, int64_t batch) {
  const auto known = std::ranges::find_if(
      recordings_, [&](const Recording& each) { return each.plan_id == plan_id && each.batch == batch; });
  if (known == recordings_.end()) return nullptr;
  recordings_.splice(recordings_.begin(), recordings_, known);
  return &recordings_.front();
}

Recording& Workspace::add(Recording recording) {
  if (recordings_.size() == most_graphs) recordings_.pop_back();
  return recordings_.emplace_front(std::move(recording));
}

std::shared_ptr<Workspace> WorkspacePool::borrow() {
  std::unique_ptr<Workspace> workspace;
  if (const std::lock_guard lock(mutex_); !idle_.empty()) {
    workspace = std::move(idle_.back());
    idle_.pop_back();
  }
  if (!workspace) workspace = std::make_unique<Workspace>(device_);
  return {workspace.release(), [this, exceptions = std::uncaught_exceptions()](Workspace* borrowed) {
            std::unique_ptr<Workspace> returned(borrowed);
            if (std::uncaught_exceptions() > exceptions) return;  // Its run failed, and may have left work in flight.
            const std::lock_guard lock(mutex_);
            idle_.push_back(std::move(returned));
          }};
}

void WorkspacePool::free_idle_workspaces() {
  const std::lock_guard lock(mutex_);
  idle_.clear();
}

}  // namespace anybatch::cuda
