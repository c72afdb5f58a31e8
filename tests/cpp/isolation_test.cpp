// Neither another sample nor another thread can change a row.
#include <algorithm>
#include <future>

#include "anybatch/engine.hpp"
#include "cpu/backend.hpp"
#include "cpu_support.hpp"
#include "diagnostics/measure.hpp"
#include "sample_graphs.hpp"

namespace anybatch {
namespace {

TEST(Isolation, ExtremeValuesStayInTheirRowAtEachLevelOfTheCpu) {
  for (const samples::Sample& sample : samples::all()) {
    SCOPED_TRACE(sample.name);
    const Graph graph = sample.make();
    const Plan plan = samples::plan_of(graph, Arithmetic::f32, {});
    at_each_level(
        [&] { samples::expect_isolation(*cpu::make_backend({.threads = 1})->compile(plan, false, {}), graph); });
  }
}

Outputs run_example(const Engine& engine, int64_t batch) {
  const std::map<std::string, Tensor> inputs = engine::example_inputs(engine, batch);
  return engine.run(Inputs(inputs.begin(), inputs.end()));
}

/// `run(engine, n)` for n up to 40 in eight threads, on an engine that has yet to compile, against one thread's bits.
void check_threads(const std::string& model, Options options, const std::function<Outputs(const Engine&, int)>& run) {
  const auto file = std::filesystem::path(ANYBATCH_SOURCE_DIR) / "tests/fuzz/inputs/model" / model;
  options.device = "cpu";
  const Engine shared = Engine::build(file, options);
  options.threads = 1;
  const Engine alone = Engine::build(file, options);
  std::vector<Outputs> expected;
  for (int n = 1; n <= 40; ++n) expected.push_back(run(alone, n));

  std::vector<std::future<void>> threads(8);
  for (unsigned seed = 0; seed < threads.size(); ++seed) {
    threads[seed] = std::async(std::launch::async, [&, seed] {
      std::mt19937 random(seed);
      for (int turn = 0; turn < 25; ++turn) {
        const auto i = static_cast<int>(random() % expected.size());
        for (const auto& [name, tensor] : run(shared, i + 1)) {
          EXPECT_TRUE(std::ranges::equal(tensor.bytes(), expected[i].at(name).bytes())) << name << ", batch " << i + 1;
        }
        EXPECT_EQ(shared.report().outputs.size(), alone.outputs().size());
      }
    });
  }
  for (std::future<void>& thread : threads) thread.get();
}

TEST(Isolation, EightThreadsWithManySizesGetTheBitsOfOne) {
  const Tensor calib = samples::random_tensor(DType::f32, {12, 3, 8, 8}, 0);
  // The budget is small enough that runs wait for one another's memory.
  for (const Options& options : {Options{.max_memory = 200'000},
                                 Options{.precision = Precision::int8, .calib = Inputs{{"x", TensorView(calib)}}}}) {
    check_threads("small-network", options, [](const Engine& engine, int n) {
      return engine.run(samples::random_tensor(DType::f32, {n, 3, 4 + 9 * (n % 4), 24}, n));
    });
  }
}

TEST(Isolation, EightThreadsThroughHostStepsGetTheBitsOfOne) { check_threads("host-steps", {}, run_example); }

}  // namespace
}  // namespace anybatch
