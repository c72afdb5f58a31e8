#include <gtest/gtest.h>

#include <algorithm>
#include <cstdlib>
#include <map>

#include "base/threads.hpp"
#include "cuda/backend.hpp"
#include "cuda/generate/recipe.hpp"
#include "cuda/runtime/compiler.hpp"
#include "eval/build.hpp"
#include "sample_graphs.hpp"

namespace anybatch::cuda {
namespace {

constexpr int any_version = 99;
constexpr Target target = target_for(Tier::wgmma);

/// Sets a variable of the environment for as long as it lives.
class Switch {
 public:
  Switch(const char* name, const std::string& value) : name_(name) { setenv(name, value.c_str(), 1); }
  Switch(const Switch&) = delete;
  Switch& operator=(const Switch&) = delete;
  ~Switch() { unsetenv(name_); }

 private:
  const char* name_;
};

Gpu gpu_of(int architecture) { return {architecture, 132, int64_t{228} * 1024, best_tier(architecture)}; }

class Samples : public testing::TestWithParam<samples::Sample> {
 protected:
  Graph graph = GetParam().make();

  static std::vector<Arithmetic> arithmetics() {
    if (!GetParam().multiplies) return {Arithmetic::f32};
    return {Arithmetic::f16, Arithmetic::tf32, Arithmetic::f32};
  }
};

using CudaSource = Samples;

/// Each kernel in one variant, the next kernel in the next, so that all are met without compiling every pair.
void expect_to_compile(const Graph& graph, Arithmetic arithmetic, int architecture, bool sizes_vary) {
  const Plan plan = samples::plan_of(graph, arithmetic, target_for(best_tier(architecture)));
  const Setting setting(plan, gpu_of(architecture), sizes_vary);
  const Compiler compiler(architecture, any_version, false);
  parallel_for(std::ssize(plan.kernels), [&](int64_t i) {
    const Recipe recipe = recipe_for(plan.kernels[i], setting);
    const Variant& variant = recipe.variants.at(i * 7 % recipe.variants.size());
    const Compiled compiled = compiler.compile(variant.source);
    EXPECT_FALSE(compiled.cubin.empty());
    // C75xx: ptxas has serialized the wgmma instructions or ignored setmaxnreg.
    for (const char* complaint : {"warning", "C75"})
      EXPECT_EQ(compiled.log.find(complaint), std::string::npos) << variant.name << compiled.log;
  });
}

TEST_P(CudaSource, CompilesForHopper) { expect_to_compile(graph, Arithmetic::f16, 90, false); }

TEST_P(CudaSource, CompilesForTuringWithSizesGivenAtLaunch) { expect_to_compile(graph, Arithmetic::f16, 75, true); }

TEST(CudaSourceTiers, CompileForAmpereAndForCudaCores) {
  for (const samples::Sample& sample : samples::all()) {
    if (sample.name != "attention" && sample.name != "integer_convolutions") continue;
    expect_to_compile(sample.make(), Arithmetic::tf32, 80, false);
    expect_to_compile(sample.make(), Arithmetic::f32, 72, false);
  }
}

TEST(CudaSourceTiers, GiveEveryDenseF16ConvolutionToWgmma) {
  const Plan plan = samples::plan_of(samples::all().front().make(), Arithmetic::f16, target);
  for (const Kernel& kernel : plan.kernels) {
    if (multiply_adds(kernel) == 0) continue;
    EXPECT_TRUE(recipe_for(kernel, {plan, gpu_of(90), false}).variants.front().name.starts_with("wgmma"))
        << summary_of(kernel);
  }
}

class OnGpu : public Samples {
 protected:
  static constexpr int batch = 7;

  void SetUp() override {
    try {
      make_backend(0, {});
    } catch (const Error& error) {
      GTEST_SKIP() << error.message();
    }
  }

  static std::unique_ptr<Executable> compile(const Plan& plan, bool sizes_vary = false, int64_t max_memory = 0) {
    return make_backend(0, {available_threads(), max_memory})->compile(plan, sizes_vary, {});
  }
};

TEST_P(OnGpu, EveryTierGivesTheReferenceAndKeepsTheBatchRule) {
  const samples::Rows expected = samples::evaluate_each(graph, 0, batch);
  for (const char* tier : {"cores", "mma-turing", "mma", "wgmma"}) {
    const Switch forced("ANYBATCH_CUDA_TIER", tier);
    for (const Arithmetic arithmetic : arithmetics()) {
      SCOPED_TRACE(std::string(tier) + ", arithmetic " + std::to_string(static_cast<int>(arithmetic)));
      const Plan plan = samples::plan_of(graph, arithmetic, make_backend(0, {})->target());
      const auto executable = compile(plan);
      const samples::Rows rows = samples::run(*executable, graph, 0, batch);
      samples::expect_close(rows, expected, samples::tolerance_of(arithmetic));
      samples::expect_same_bits(samples::run(*executable, graph, 5, 1), rows, 5);
      samples::expect_same_bits(samples::run(*executable, graph, 3, 3), rows, 3);
    }
  }
}

TEST_P(OnGpu, SizesGivenAtLaunchAndSmallPartsChangeNoBit) {
  const Plan plan = samples::plan_of(graph, Arithmetic::f16, target);
  const samples::Rows rows = samples::run(*compile(plan), graph, 0, batch);
  samples::expect_same_bits(samples::run(*compile(plan, true), graph, 0, batch), rows);
  samples::expect_same_bits(
      samples::run(*compile(plan, false, 2 * weight_bytes(plan) + 5 * bytes_per_sample(plan)), graph, 0, batch), rows);
}

TEST_P(OnGpu, EveryVariantThatTheTunerMayChooseGivesTheSameBits) {
  constexpr int large_batch = 150;  // So that each block takes several tiles and the ring of stages wraps.
  for (const Arithmetic arithmetic : arithmetics()) {
    const Plan plan = samples::plan_of(graph, arithmetic, target);
    const samples::Rows rows = samples::run(*compile(plan), graph, 0, large_batch);
    std::size_t variants = 0;
    for (const Kernel& kernel : plan.kernels)
      variants = std::max(variants, recipe_for(kernel, {plan, gpu_of(90), false}).variants.size());
    for (std::size_t variant = 0; variant < variants; ++variant) {
      const Switch forced("ANYBATCH_CUDA_VARIANT", std::to_string(variant));
      const auto executable = compile(plan);
      SCOPED_TRACE(testing::PrintToString(executable->kernel_names(1)));
      samples::expect_same_bits(samples::run(*executable, graph, 0, large_batch), rows);
      samples::expect_same_bits(samples::run(*executable, graph, 9, 1), rows, 9);
    }
  }
}

const auto name_of_sample = [](const testing::TestParamInfo<samples::Sample>& sample) { return sample.param.name; };
INSTANTIATE_TEST_SUITE_P(Cuda, CudaSource, testing::ValuesIn(samples::all()), name_of_sample);
INSTANTIATE_TEST_SUITE_P(Cuda, OnGpu, testing::ValuesIn(samples::all()), name_of_sample);

}  // namespace
}  // namespace anybatch::cuda
