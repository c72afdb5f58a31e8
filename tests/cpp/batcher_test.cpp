// The batcher's queue, with an engine that the test plays, and then a real one under many threads.
#include "batching/requests/batcher.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <future>
#include <latch>
#include <mutex>

#include "anybatch/engine.hpp"
#include "base/rows.hpp"
#include "sample_graphs.hpp"

namespace anybatch::engine {
namespace {

using namespace std::chrono_literals;

/// A request is known by its number of samples. It must be compiled for if that is 5, and fails if it is 7.
class Script {
 public:
  explicit Script(Batcher::Settings settings) : batcher_(work(), settings) {}

  std::future<Reply> submit(int64_t samples, bool is_cancelled = false) {
    const auto promise = std::make_shared<std::promise<Reply>>();
    std::future<Reply> future = promise->get_future();
    batcher_.submit(
        {.samples = samples},
        {[promise](Reply reply) { promise->set_value(std::move(reply)); }, {}, [=] { return is_cancelled; }});
    return future;
  }

  std::latch may_compile{1};
  std::vector<Shape> launches;  ///< Those that succeeded.

 private:
  std::vector<Outputs> launch(std::span<const Batch> batches) {
    Shape sizes;
    for (const Batch& batch : batches) sizes.push_back(batch.samples);
    if (std::ranges::count(sizes, 7) > 0) throw std::range_error("seven");
    const std::lock_guard lock(mutex_);
    launches.push_back(sizes);
    return std::vector<Outputs>(batches.size());
  }

  Batcher::Work work() {
    return {.is_compiled = [](const Batch& batch) { return batch.samples != 5; },
            .compile = [this](const Batch&, const Listener&) { may_compile.wait(); },
            .can_merge = [](const Batch&, const Batch&) { return true; },
            .run =
                [this](const Batch& batch, const Listener&) {
                  return launch({&batch, 1}).front();
                },
            .run_together = [this](std::span<const Batch> batches, const Listener&) { return launch(batches); }};
  }

  std::mutex mutex_;
  Batcher batcher_;
};

TEST(Batcher, AFullLaunchStartsWithoutWaitingOutTheDelay) {
  Script script({.max_delay = 1h, .max_queue = 9, .most_samples = 6});
  std::array replies = {script.submit(1), script.submit(2), script.submit(3)};
  for (std::future<Reply>& reply : replies) reply.wait();
  EXPECT_EQ(script.launches, (std::vector<Shape>{{1, 2, 3}}));
}

TEST(Batcher, AFailureOrACancellingTouchesNoOtherRequest) {
  Script script({.max_delay = 1h, .max_queue = 9, .most_samples = 17});
  std::array replies = {script.submit(1), script.submit(2), script.submit(4, true), script.submit(7), script.submit(3)};
  for (std::size_t i = 0; i < replies.size(); ++i) {
    const Reply reply = replies.at(i).get();
    EXPECT_EQ(reply.is_cancelled, i == 2);
    EXPECT_EQ(reply.error != nullptr, i == 3);
  }
  EXPECT_EQ(script.launches, (std::vector<Shape>{{1, 2}, {3}}));
}

TEST(Batcher, OnlyTheRequestThatNeedsAPlanWaitsForIt) {
  Script script({.max_queue = 9, .most_samples = 99});
  const std::future<Reply> waiting = script.submit(5);
  script.submit(2).wait();
  script.may_compile.count_down();
  waiting.wait();
  EXPECT_EQ(script.launches, (std::vector<Shape>{{2}, {5}}));
}

TEST(Batcher, AFullQueueRefusesAndClosingAnswersTheRest) {
  std::vector<std::future<Reply>> replies;
  {
    Script script({.max_delay = 1h, .max_queue = 2, .most_samples = 99, .launches_at_once = 2});
    for (const int samples : {1, 5}) replies.push_back(script.submit(samples));
    EXPECT_THROW(script.submit(3), Error);
    script.may_compile.count_down();
  }
  EXPECT_EQ(replies[0].get().samples, 1);
  EXPECT_EQ(replies[1].get().samples, 5);
}

TEST(Batcher, EightThreadsWithManySizesGetTheBitsOfRun) {
  const auto file = std::filesystem::path(ANYBATCH_SOURCE_DIR) / "tests/fuzz/inputs/model/small-network";
  const Engine engine = Engine::build(file, {.device = "cpu"});
  std::vector<std::future<void>> threads(8);
  for (int thread = 0; thread < std::ssize(threads); ++thread) {
    threads[thread] = std::async(std::launch::async, [&, thread] {
      for (int turn = 0; turn < 20; ++turn) {
        const int n = 20 * thread + turn;
        const Tensor x = samples::random_tensor(DType::f32, {1 + n % 3, n % 19 == 0 ? 2 : 3, 4 + n % 4, 8}, n);
        std::future<Outputs> future = engine.submit(x);
        if (n % 19 == 0) {
          EXPECT_THROW(future.get(), Error);
          continue;
        }
        for (const auto& [name, tensor] : future.get()) EXPECT_TRUE(identical(tensor, engine.run(x).at(name))) << n;
      }
    });
  }
  for (std::future<void>& thread : threads) thread.get();
}

}  // namespace
}  // namespace anybatch::engine
