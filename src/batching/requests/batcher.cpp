#include "batching/requests/batcher.hpp"

#include <unistd.h>

#include <condition_variable>
#include <list>
#include <thread>

#include "base/error.hpp"

namespace anybatch::engine {
namespace {

using Clock = std::chrono::steady_clock;

struct Request {
  Batch batch;
  Caller caller;
  Clock::time_point arrival = Clock::now();
};

/// Runs requests that can be merged, and answers each.
class Launch {
 public:
  explicit Launch(const Batcher::Work& work) : work_(work) {}

  /// A failure does not say whose it is, so each half is tried again, until the request at fault runs alone.
  void run(std::span<const Request> requests) const {
    if (requests.size() == 1) return run_alone(requests.front());
    std::optional<std::vector<Outputs>> outputs = try_together(requests);
    if (!outputs) {
      run(requests.first(requests.size() / 2));
      return run(requests.subspan(requests.size() / 2));
    }
    for (std::size_t i = 0; i < requests.size(); ++i) {
      answer(requests[i], {.outputs = std::move((*outputs)[i]), .leads_launch = i == 0});
    }
  }

 private:
  void run_alone(const Request& request) const {
    Reply reply{.leads_launch = true};
    try {
      reply.outputs = work_.run(request.batch, request.caller.listener);
    } catch (...) {
      reply.error = std::current_exception();
    }
    answer(request, std::move(reply));
  }

  std::optional<std::vector<Outputs>> try_together(std::span<const Request> requests) const {
    try {
      std::vector<Batch> batches;
      batches.reserve(requests.size());
      for (const Request& request : requests) batches.push_back(request.batch);
      const auto warn_all = [&](std::string_view message) {
        for (const Request& request : requests) request.caller.listener.warning(message);
      };
      return work_.run_together(batches, {.warning = warn_all});
    } catch (...) {
      return std::nullopt;
    }
  }

  void answer(const Request& request, Reply reply) const {
    reply.samples = request.batch.samples;
    reply.waited = start_ - request.arrival;
    reply.ran = Clock::now() - start_;
    request.caller.answer(std::move(reply));
  }

  const Batcher::Work& work_;
  Clock::time_point start_ = Clock::now();
};

/// Answers the request if its caller has cancelled it.
bool withdraw(const Request& request) {
  if (!request.caller.has_cancelled()) return false;
  request.caller.answer({.is_cancelled = true});
  return true;
}

}  // namespace

/// A request whose sizes are new goes through the compiling thread first, so that no other waits for its plan.
class Batcher::Queue {
 public:
  Queue(const Work& work, const Settings& settings) : work_(work), settings_(settings) {}

  ~Queue() {
    {
      const std::scoped_lock lock(mutex_);
      is_closing_ = true;
    }
    has_uncompiled_.notify_all();
    has_ready_.notify_all();
    for (std::thread& thread : threads_) thread.join();
  }

  bool is_inherited() const { return process_ != getpid(); }

  void add(Request request, bool is_compiled) {
    std::unique_lock lock(mutex_);
    if (std::ssize(ready_) + std::ssize(uncompiled_) >= settings_.max_queue) {
      throw Error(ErrorKind::out_of_memory, fmt::format("the queue is full: {} requests wait", settings_.max_queue),
                  "try again when some have been answered, or raise max_queue");
    }
    if (threads_.empty()) threads_.emplace_back([this] { keep_compiling(); });
    while (std::ssize(threads_) <= settings_.launches_at_once) threads_.emplace_back([this] { keep_launching(); });
    if (is_compiled) ready_samples_ += request.batch.samples;
    (is_compiled ? ready_ : uncompiled_).push_back(std::move(request));
    lock.unlock();
    (is_compiled ? has_ready_ : has_uncompiled_).notify_one();
  }

 private:
  void keep_compiling() {
    std::unique_lock lock(mutex_);
    for (;;) {
      has_uncompiled_.wait(lock, [&] { return is_closing_ || !uncompiled_.empty(); });
      if (uncompiled_.empty()) return;
      const Request& request = uncompiled_.front();
      lock.unlock();
      const bool goes_on = !withdraw(request) && compile(request);
      lock.lock();
      if (goes_on) {
        ready_samples_ += request.batch.samples;
        ready_.splice(ready_.end(), uncompiled_, uncompiled_.begin());
      } else {
        uncompiled_.pop_front();
      }
      has_ready_.notify_all();
    }
  }

  /// Answers the request if it fails.
  bool compile(const Request& request) const {
    Reply failure;
    try {
      work_.compile(request.batch, request.caller.listener);
      return true;
    } catch (...) {
      failure.error = std::current_exception();
    }
    request.caller.answer(std::move(failure));
    return false;
  }

  void keep_launching() {
    for (std::vector<Request> requests; !(requests = take_when_due()).empty(); requests.clear()) {
      std::erase_if(requests, withdraw);
      if (!requests.empty()) Launch(work_).run(requests);
    }
  }

  /// Gives none when the queue has closed and is empty.
  std::vector<Request> take_when_due() {
    std::unique_lock lock(mutex_);
    for (;;) {
      has_ready_.wait(lock, [&] { return !ready_.empty() || (is_closing_ && uncompiled_.empty()); });
      if (ready_.empty()) return {};
      const Clock::time_point due = ready_.front().arrival + settings_.max_delay;
      if (is_closing_ || ready_samples_ >= settings_.most_samples || Clock::now() >= due) return take();
      has_ready_.wait_until(lock, due);
    }
  }

  /// The oldest request, and those among the next that fit in its launch.
  std::vector<Request> take() {
    std::vector<Request> taken;
    int64_t samples = 0;
    auto next = ready_.begin();
    for (int64_t seen = 0; next != ready_.end() && seen < settings_.most_samples; ++seen) {
      const Batch& batch = next->batch;
      if (taken.empty() ||
          (samples + batch.samples <= settings_.most_samples && work_.can_merge(taken.front().batch, batch))) {
        samples += batch.samples;
        taken.push_back(std::move(*next));
        next = ready_.erase(next);
      } else {
        ++next;
      }
    }
    ready_samples_ -= samples;
    if (!ready_.empty() || is_closing_) has_ready_.notify_all();
    return taken;
  }

  const Work& work_;
  const Settings& settings_;
  const pid_t process_ = getpid();
  std::mutex mutex_;  ///< Guards all below, and is never held while a request compiles or runs.
  std::condition_variable has_uncompiled_;
  std::condition_variable has_ready_;
  std::list<Request> uncompiled_;  ///< The first is being compiled for.
  std::list<Request> ready_;
  int64_t ready_samples_ = 0;
  bool is_closing_ = false;
  std::vector<std::thread> threads_;
};

Batcher::Batcher(Work work, Settings settings) : work_(std::move(work)), settings_(settings) {}

Batcher::~Batcher() { forget_if_forked(); }

void Batcher::forget_if_forked() {
  if (queue_ && queue_->is_inherited()) std::ignore = queue_.release();
}

void Batcher::submit(Batch batch, const Caller& caller) {
  const bool is_compiled = work_.is_compiled(batch);
  std::unique_lock lock(mutex_);
  forget_if_forked();
  if (!queue_) queue_ = std::make_unique<Queue>(work_, settings_);
  Queue& queue = *queue_;
  lock.unlock();
  queue.add({std::move(batch), caller}, is_compiled);
}

}  // namespace anybatch::engine
