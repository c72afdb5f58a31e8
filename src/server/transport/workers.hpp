#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

namespace anybatch::server {

/// A thread for each task, up to a limit. Tasks spend their time waiting, so none queues behind another.
class Workers {
 public:
  explicit Workers(std::size_t most) : most_(most) {}

  /// Waits for the tasks.
  ~Workers() {
    {
      const std::scoped_lock lock(mutex_);
      is_closing_ = true;
    }
    has_task_.notify_all();
    for (std::thread& thread : threads_) thread.join();
  }

  /// False if no thread can be had. `task` must not throw.
  bool try_start(std::function<void()> task) {
    const std::scoped_lock lock(mutex_);
    if (unfinished_ == most_) return false;
    try {
      if (unfinished_ == threads_.size()) threads_.emplace_back([this] { work(); });
    } catch (const std::system_error&) {
      return false;
    }
    tasks_.push_back(std::move(task));
    ++unfinished_;
    has_task_.notify_one();
    return true;
  }

 private:
  void work() {
    for (std::unique_lock lock(mutex_);; --unfinished_) {
      has_task_.wait(lock, [&] { return is_closing_ || !tasks_.empty(); });
      if (tasks_.empty()) return;
      std::function<void()> task = std::move(tasks_.front());
      tasks_.pop_front();
      lock.unlock();
      std::exchange(task, nullptr)();
      lock.lock();
    }
  }

  std::size_t most_;
  std::mutex mutex_;
  std::condition_variable has_task_;
  std::deque<std::function<void()>> tasks_;
  std::size_t unfinished_ = 0;
  bool is_closing_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace anybatch::server
