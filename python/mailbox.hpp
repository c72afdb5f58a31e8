#pragma once

#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>

#include "engine/access.hpp"

namespace anybatch {

/// Holds the replies to submitted requests until Python collects them, so that an engine's threads never need the GIL.
class Mailbox {
 public:
  struct Answer {
    std::int64_t number = 0;
    engine::Reply reply;
    std::vector<std::string> warnings;
  };

  struct Ticket {
    void cancel() const { *is_cancelled = true; }

    std::shared_ptr<std::atomic<bool>> is_cancelled = std::make_shared<std::atomic<bool>>(false);
  };

  Ticket submit(const Engine& engine, const Inputs& inputs, std::int64_t number) const {
    Ticket ticket;
    const auto warnings = std::make_shared<std::vector<std::string>>();
    const auto answer = [box = box_, number, warnings](engine::Reply reply) {
      const std::scoped_lock lock(box->mutex);
      box->answers.push_back({number, std::move(reply), std::move(*warnings)});
      box->has_answers.notify_one();
    };
    const Listener listener{.warning = [warnings](std::string_view message) { warnings->emplace_back(message); }};
    engine::submit(engine, inputs, {answer, listener, [ticket] { return ticket.is_cancelled->load(); }});
    return ticket;
  }

  /// Waits at most this long for the first answer.
  std::vector<Answer> collect(double seconds) const {
    std::unique_lock lock(box_->mutex);
    box_->has_answers.wait_for(lock, std::chrono::duration<double>(seconds), [&] { return !box_->answers.empty(); });
    return std::exchange(box_->answers, {});
  }

 private:
  struct Box {
    std::mutex mutex;
    std::condition_variable has_answers;
    std::vector<Answer> answers;
  };

  std::shared_ptr<Box> box_ = std::make_shared<Box>();
};

}  // namespace anybatch
