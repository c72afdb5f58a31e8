#include "cuda/execute/workspace.hpp"

#include <algorithm>
#include <bit>

#include "base/error.hpp"

namespace anybatch::cuda {
namespace {

constexpr std::size_t most_graphs = 32;
constexpr int64_t fewest_check_words = 1024;
constexpr int64_t fewest_table_bytes = int64_t{1} << 20;

}  // namespace

void Workspace::reserve(int64_t bytes, int64_t staged_bytes, int64_t most_bytes) {
  // The old memory goes first, so that old and new never have to fit together.
  if (bytes > memory_.size()) {
    const int64_t size = std::max(bytes, std::min(memory_.size() * 3 / 2, most_bytes));
    recordings_.clear();
    memory_ = {};
    memory_ = DeviceMemory(device_, size);
  }
  if (staged_bytes > std::ssize(staging())) {
    const int64_t size = std::max(staged_bytes, std::min(std::ssize(staging()) * 3 / 2, most_bytes));
    staging_ = {};
    staging_ = PinnedMemory(device_, size);
  }
}

bool Workspace::reserve_launch_tables(int64_t bytes) {
  if (bytes <= launch_tables_.size()) return false;
  launch_tables_ = DeviceMemory(device_, std::max(2 * bytes, fewest_table_bytes));
  return true;
}

void Workspace::reserve_crew_memory() {
  if (crew_memory_.size() == 0)
    crew_memory_ = DeviceMemory(device_, device_.gpu().sm_count * (meeting_bytes + 2 * mailbox_bytes));
}

void Workspace::reserve_checks(int64_t samples) {
  if (samples <= std::ssize(report())) return;
  const auto bytes =
      static_cast<int64_t>(sizeof(std::uint32_t) * std::bit_ceil<std::uint64_t>(std::max(samples, fewest_check_words)));
  recordings_.clear();
  failed_checks_ = DeviceMemory(device_, bytes);
  report_ = PinnedMemory(device_, bytes);
  std::ranges::fill(report(), 0);
  alarm_ = PinnedMemory(device_, sizeof(std::uint32_t));
  *alarm() = 0;
}

void Workspace::leave_on(const Stream& stream) {
  stream.record(last_use_);
  is_left_ = true;
}

void Workspace::take_up_on(const Stream& stream) {
  if (std::exchange(is_left_, false)) stream.follow(last_use_);
}

Recording& Workspace::recording_of(std::uint64_t schedule) {
  if (const auto known = std::ranges::find(recordings_, schedule, &Recording::schedule); known != recordings_.end()) {
    recordings_.splice(recordings_.begin(), recordings_, known);
    return recordings_.front();
  }
  if (recordings_.size() == most_graphs) recordings_.pop_back();
  return recordings_.emplace_front(Recording{schedule});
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
