#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cstdlib>
#include <map>

#include "base/system/threads.hpp"
#include "builder/build.hpp"
#include "cpu/backend.hpp"
#include "cuda/backend.hpp"
#include "cuda/driver/compiler.hpp"
#include "cuda/execute/branches.hpp"
#include "cuda/generate/candidates.hpp"
#include "cuda/generate/report.hpp"
#include "cuda/generate/tensors/copies.hpp"
#include "cuda/generate/tensors/resample.hpp"
#include "cuda/generate/typical_gpu.hpp"
#include "sample_graphs.hpp"

namespace anybatch::cuda {
namespace {

constexpr int any_version = 99;
constexpr Target target = target_for(Tier::wgmma);

/// Sets a variable of the environment for as long as it lives.
class Switch {
 public:
  Switch(const char* name, const std::string& value) : name_(name) {
    if (const char* before = std::getenv(name)) before_ = before;
    setenv(name, value.c_str(), 1);
  }
  Switch(const Switch&) = delete;
  Switch& operator=(const Switch&) = delete;
  ~Switch() { before_ ? setenv(name_, before_->c_str(), 1) : unsetenv(name_); }

 private:
  const char* name_;
  std::optional<std::string> before_;
};

class Samples : public testing::TestWithParam<samples::Sample> {
 protected:
  Graph graph = GetParam().make();

  static std::vector<Arithmetic> arithmetics() {
    if (!GetParam().multiplies) return {Arithmetic::f32};
    return {Arithmetic::f16, Arithmetic::tf32, Arithmetic::f32};
  }
};

using CudaSource = Samples;

/// The shared memory that a kernel declares itself, from the words "N bytes smem" in the compiler's log.
int64_t static_shared_bytes(const std::string& log) {
  const std::size_t end = log.find(" bytes smem");
  return end == std::string::npos ? 0 : std::stoll(log.substr(log.rfind(' ', end - 1)));
}

/// Registers need no check: a kernel states its number of threads, and ptxas keeps it within what those may have.
void expect_to_fit(const Variant& variant, const Gpu& gpu, int64_t static_bytes = 0) {
  EXPECT_LE(variant.shared_bytes + static_bytes + reserved_shared_bytes, gpu.shared_bytes_per_sm) << variant.name;
}

/// Compiles one variant from each set of candidates, another for each kernel, so that all kinds are met at little cost.
void expect_to_compile(const Graph& graph, Arithmetic arithmetic, int architecture, bool sizes_vary) {
  const Plan plan = samples::plan_of(graph, arithmetic, target_for(typical_gpu(architecture)));
  const Setting setting(plan, typical_gpu(architecture), sizes_vary);
  const Compiler compiler(architecture, any_version, false);
  parallel_for(std::ssize(plan.kernels), [&](int64_t i) {
    for (const Candidates& candidates : candidates_for(i, setting)) {
      const Variant& variant = candidates.variants.at(i * 7 % candidates.variants.size());
      const Compiled compiled = compiler.compile(variant.source);
      EXPECT_FALSE(compiled.cubin.empty());
      expect_to_fit(variant, setting.gpu, static_shared_bytes(compiled.log));
      // C75xx: ptxas has serialized the wgmma instructions or ignored setmaxnreg.
      for (const char* complaint : {"warning #", "ptxas warning", "C75"})
        EXPECT_EQ(compiled.log.find(complaint), std::string::npos) << variant.name << compiled.log;
    }
  });
}

TEST_P(CudaSource, CompilesForHopper) { expect_to_compile(graph, Arithmetic::f16, 90, false); }

TEST_P(CudaSource, CompilesForTuringWithSizesGivenAtLaunch) { expect_to_compile(graph, Arithmetic::f16, 75, true); }

TEST(CudaSourceTiers, CompileForAmpereAndXavier) {
  for (const samples::Sample& sample : samples::all()) {
    if (sample.name != "attention" && sample.name != "integer_convolutions") continue;
    expect_to_compile(sample.make(), Arithmetic::tf32, 80, false);
    expect_to_compile(sample.make(), Arithmetic::f32, 72, false);
  }
}

TEST(CudaSourceTiers, ServeEveryLengthAndPackAllButAWindowThatUsesTma) {
  using enum Packing;
  for (const int architecture : {75, 90}) {
    SizeTrace trace;
    const Graph graph = samples::encoder(trace.add_symbol("length", 40));
    const Plan plan = samples::plan_of(graph, Arithmetic::f16, target_for(best_tier(architecture)));
    const Setting setting(plan, typical_gpu(architecture), false);
    const std::map<std::string, Packing> convolutions{{"conv 3x3 64>64", architecture == 90 ? apart : frames},
                                                      {"conv 1x1 64>192", rows},
                                                      {"conv 1x1 64>64", rows},
                                                      {"conv 1x1 64>8", samples}};
    for (std::size_t i = 0; i < plan.kernels.size(); ++i) {
      const Variant variant = candidates_for(i, setting).front().variants.back();
      const std::string name = summary_of(plan.kernels[i]);
      EXPECT_EQ(variant.packing, name.starts_with("conv") ? convolutions.at(name) : frames) << name;
      EXPECT_FALSE(Compiler(architecture, any_version, false).compile(variant.source).cubin.empty());
    }
    for (const int64_t length : {2, 41, 64, 5000}) EXPECT_TRUE(trace.at(Shape{length}).has_value()) << length;
  }
}

TEST(CudaSourceTiers, GiveALongListTheSmsThatTheBatchLeaves) {
  const Value row = input({DType::f32, {1, 2'000'000}});
  const Graph graph{{row}, {apply(op::TopK{100}, {row}), apply(op::TopK{2'000'000}, {row})}};
  const Plan plan = samples::plan_of(graph, Arithmetic::f32, target);
  const Setting setting(plan, card_named("h100").gpu(), false);
  const std::vector<Address> nowhere(plan.buffers.size());
  ASSERT_EQ(plan.kernels.size(), 2);
  for (const std::size_t kernel : {0, 1}) {
    const Variant variant = candidates_for(kernel, setting).front().variants.front();
    for (const auto& [batch, blocks] : {std::pair{1, 132}, {5, 130}, {67, 67}, {500, 500}})
      EXPECT_EQ(variant.launch({.head = {.batch = batch}, .buffers = nowhere, .all_samples = batch}).blocks, blocks);
  }
}

TEST(CudaBranches, KeepKernelsWithCrewsInARow) {
  Graph sorts;
  Graph maps;
  for (int i = 0; i < 4; ++i) {
    const Value row = input({DType::f32, {1, 100'000}});
    sorts.outputs.push_back(apply(op::TopK{100}, {sorts.inputs.emplace_back(row)}));
    maps.outputs.push_back(maps.inputs.emplace_back(row) + 1);
  }
  EXPECT_FALSE(Branches::of(samples::plan_of(sorts, Arithmetic::f32, target)).has_value());
  EXPECT_TRUE(Branches::of(samples::plan_of(maps, Arithmetic::f32, target)).has_value());
}

TEST(CudaSourceTiers, RefuseATopKWhosePositionsDoNotFitAKey) {
  const Value row = input({DType::u8, {1, int64_t{1} << 32}});
  const Graph graph{{row}, {apply(op::TopK{1}, {row})}};
  EXPECT_THAT([&] { samples::plan_of(graph, Arithmetic::f32, target); },
              testing::ThrowsMessage<Error>(testing::HasSubstr("at most 2^31 elements")));
}

void expect_all_to_fit(const Plan& plan, const Gpu& gpu) {
  const Setting setting(plan, gpu, false);
  for (std::size_t i = 0; i < plan.kernels.size(); ++i) {
    const std::vector<Candidates> all = candidates_for(i, setting);
    EXPECT_FALSE(all.front().variants.empty());
    for (const Candidates& candidates : all) {
      for (const Variant& variant : candidates.variants) expect_to_fit(variant, gpu);
    }
  }
}

TEST_P(CudaSource, EveryVariantFitsEachCard) {
  for (const Card& card : known_cards()) {
    SCOPED_TRACE(card.name);
    const Gpu gpu = card.gpu();
    const Plan plan = samples::plan_of(graph, Arithmetic::f16, target_for(gpu));
    expect_all_to_fit(plan, gpu);
    if (GetParam().name.ends_with("attention"))
      expect_all_to_fit(samples::plan_of(graph, Arithmetic::f32, target_for(gpu)), gpu);
  }
}

/// The source of a variant of an FP16 convolution.
std::string convolution_for(const Gpu& gpu) {
  const Plan plan = samples::plan_of(samples::named("residual_network"), Arithmetic::f16, target_for(gpu.tier));
  const auto product = std::ranges::find_if(plan.kernels, [](const Kernel& each) { return multiply_adds(each) > 0; });
  return candidates_for(product - plan.kernels.begin(), {plan, gpu, false}).front().variants.back().source;
}

TEST(CudaCards, AConvolutionCompilesForEach) {
  parallel_for(std::ssize(known_cards()), [](int64_t i) {
    const Card& card = known_cards()[i];
    EXPECT_FALSE(Compiler(card.architecture, any_version, false).compile(convolution_for(card.gpu())).cubin.empty());
  });
}

constexpr int future_architecture = 990;

TEST(CudaCards, OneThatIsNewerThanNvrtcGetsPtx) {
  const std::string source = convolution_for(card_named("rtx-5090").gpu());
  const std::string ptx = Compiler(future_architecture, any_version, false).compile(source).cubin;
  EXPECT_THAT(ptx, testing::HasSubstr(".entry run"));
  EXPECT_THAT(ptx, testing::HasSubstr("griddepcontrol.wait"));
  // The driver's compiler may contract only what has no rounding mode.
  for (const char* loose : {"\tmul.f32", "\tadd.f32"}) EXPECT_THAT(ptx, testing::Not(testing::HasSubstr(loose)));
}

TEST(CudaCards, AnImitatedOneGetsNoLaterInstructions) {
  const std::string source = convolution_for(card_named("rtx-2080").gpu());
  const Compiler imitating(future_architecture, any_version, false, 75);
  const std::string ptx = imitating.compile(source).cubin;
  EXPECT_THAT(ptx, testing::HasSubstr("mma.sync.aligned.m16n8k8"));
  for (const char* later : {"griddepcontrol", "cp.async", "cvt.rn.f16x2", "max.NaN"})
    EXPECT_THAT(ptx, testing::Not(testing::HasSubstr(later)));
  EXPECT_NE(imitating.key_of(source), Compiler(future_architecture, any_version, false).key_of(source));
}

TEST(CudaCards, AnUnknownOneIsRefusedWithTheKnownOnes) {
  const Switch card("ANYBATCH_CUDA_CARD", "rtx-1");
  EXPECT_THAT([] { make_backend(0, {}); },
              testing::ThrowsMessage<Error>(testing::HasSubstr("xavier-nx, t4, rtx-2080")));
}

TEST(CudaSourceTiers, CompileWhatMovesCallersTensors) {
  const char* asked_for = std::getenv("ANYBATCH_TEST_ARCHITECTURE");
  const Compiler compiler(asked_for != nullptr ? std::stoi(asked_for) : 90, any_version, false);
  for (const Variant* kernel : {&resampling_kernel(), &gathering_kernel(), &compacting_kernel()})
    EXPECT_FALSE(compiler.compile(kernel->source).cubin.empty()) << kernel->name;
}

TEST(CudaSourceTiers, CompileTheReportOfChecks) {
  Plan plan = samples::plan_of(samples::named("residual_network"), Arithmetic::f16, target);
  for (const int architecture : {72, 90}) {
    const Variant report = report_kernel({plan, typical_gpu(architecture), architecture == 90});
    EXPECT_FALSE(Compiler(architecture, any_version, false).compile(report.source).cubin.empty());
    plan.checks.push_back({.outlier = {{"x", plan.inputs.front(), -1e3, 1e3}}});
  }
}

TEST(CudaCompilerDeathTest, SaysHowToGetAnNvrtcThatTheDriverCanUse) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");  // A new process, in which none is open yet.
  const auto compile_for_cuda_10 = [] {
    try {
      Compiler(75, 10, false).compile("");
    } catch (const Error& error) {
      std::fputs(error.what(), stderr);
    }
    std::_Exit(0);
  };
  EXPECT_EXIT(compile_for_cuda_10(), testing::ExitedWithCode(0), "no NVRTC.*pip install");
}

TEST(CudaCompilerDeathTest, PassesOverAnNvrtcThatIsTooNewForVolta) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto compile_with_the_systems = [] {
    unsetenv("ANYBATCH_NVRTC_DIR");
    try {
      Compiler(70, any_version, false).compile("");
      std::fputs("compiled", stderr);
    } catch (const Error& error) {
      std::fputs(error.what(), stderr);
    }
    std::_Exit(0);
  };
  EXPECT_EXIT(compile_with_the_systems(), testing::ExitedWithCode(0), "^compiled|of CUDA 12 or earlier");
}

TEST(CudaSourceTiers, CompileBf16ForHopperAndAmpere) {
  expect_to_compile(samples::named("bottlenecks"), Arithmetic::bf16, 90, false);
  expect_to_compile(samples::named("masked_attention"), Arithmetic::bf16, 90, false);
  expect_to_compile(samples::named("coded_weights"), Arithmetic::bf16, 80, false);
}

TEST(CudaSourceTiers, CompileFp8AndF32AttentionForAda) {
  expect_to_compile(samples::named("fp8_convolutions"), Arithmetic::f16, 89, false);
  expect_to_compile(samples::named("wide_attention"), Arithmetic::f32, 89, false);
}

TEST(CudaSourceTiers, CompileTf32ForHopper) {
  expect_to_compile(samples::all().front().make(), Arithmetic::tf32, 90, false);
}

/// tests/python/test_architectures.py runs this for each GPU that people own, with the NVRTC that it needs.
TEST_P(CudaSource, CompilesInEveryPrecisionForTheArchitectureAskedFor) {
  const char* architecture = std::getenv("ANYBATCH_TEST_ARCHITECTURE");
  if (architecture == nullptr) GTEST_SKIP() << "runs under ./dev test --full";
  for (const Arithmetic arithmetic : arithmetics())
    expect_to_compile(graph, arithmetic, std::stoi(architecture), false);
}

TEST(CudaSourceTiers, GiveEveryDenseF16ConvolutionToWgmma) {
  const Plan plan = samples::plan_of(samples::all().front().make(), Arithmetic::f16, target);
  for (std::size_t i = 0; i < plan.kernels.size(); ++i) {
    if (multiply_adds(plan.kernels[i]) == 0) continue;
    EXPECT_TRUE(candidates_for(i, {plan, typical_gpu(90), false}).front().variants.front().name.starts_with("wgmma"))
        << summary_of(plan.kernels[i]);
  }
}

/// Each as its first kernel and the number that it does.
std::vector<std::string> joints_of(const Plan& plan) {
  const Setting setting(plan, typical_gpu(90), false);
  std::vector<std::string> joints;
  for (std::size_t i = 0; i < plan.kernels.size(); ++i) {
    for (const Candidates& candidates : candidates_for(i, setting)) {
      if (candidates.kernels > 1)
        joints.push_back(summary_of(plan.kernels[i]) + ": " + std::to_string(candidates.kernels));
    }
  }
  return joints;
}

TEST(CudaJoints, TakeCopiesGatesAndNarrowingLayers) {
  for (const char* name : {"bottlenecks", "integer_bottlenecks"}) {
    const Plan plan = samples::plan_of(samples::named(name), Arithmetic::f16, target);
    EXPECT_THAT(joints_of(plan),
                testing::ElementsAre("conv 1x1 32>256: 2", "map [13, 11, 256]: 2", "map [13, 11, 256]: 3",
                                     "conv 1x1 384>256: 2", "conv 1x1 128>256: 2", "map [143, 144]: 2",
                                     "map [143, 144]: 3", "conv 1x1 144>64: 2"))
        << to_string(plan);
  }
}

TEST(CudaJoints, TakePoolsMeansAndSqueezes) {
  for (const char* name : {"joined_layers", "joined_integer_layers"}) {
    const Plan plan = samples::plan_of(samples::named(name), Arithmetic::f16, target);
    for (const char* layer : {"3x3 16>80", "1x3 80>32", "1x1 32>200", "1x1 200>24", "1x1 136>128"})
      EXPECT_THAT(joints_of(plan), testing::Contains(fmt::format("conv {}: 2", layer))) << name;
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

  /// Whether this GPU can imitate the card that the switch names. Hopper can imitate any.
  static bool can_imitate() {
    try {
      make_backend(0, {});
    } catch (const Error& error) {
      EXPECT_THAT(error.message(), testing::HasSubstr("lacks what it takes"));
      return false;
    }
    return true;
  }

  static std::unique_ptr<Executable> compile(const Plan& plan, bool sizes_vary = false, int64_t max_memory = 0) {
    return make_backend(0, {available_threads(), max_memory})->compile(plan, sizes_vary, {});
  }
};

TEST_P(OnGpu, EveryTierGivesTheReferenceAndKeepsTheBatchRule) {
  const samples::Rows expected = samples::evaluate_each(graph, 0, batch);
  for (const char* card : {"v100", "xavier-nx", "rtx-2080", "orin", "rtx-5090", "h100"}) {
    const Switch imitated("ANYBATCH_CUDA_CARD", card);
    if (!can_imitate()) continue;
    for (const Arithmetic arithmetic : arithmetics()) {
      SCOPED_TRACE(std::string(card) + ", arithmetic " + std::to_string(static_cast<int>(arithmetic)));
      const Plan plan = samples::plan_of(graph, arithmetic, make_backend(0, {})->target());
      const auto executable = compile(plan);
      const samples::Rows rows = samples::run(*executable, graph, 0, batch);
      samples::expect_close(rows, expected, samples::tolerance_of(arithmetic));
      samples::expect_same_bits(samples::run(*executable, graph, 5, 1), rows, 5);
      samples::expect_same_bits(samples::run(*executable, graph, 3, 3), rows, 3);
      samples::expect_isolation(*executable, graph);
    }
  }
}

TEST(CudaCardsOnGpu, OneThatSharesTheHostsMemoryCopiesAndBudgetsOnlyWhatIsReread) {
  for (const auto& [name, is_reread] : {std::pair{"joined_branches", false}, {"integer_bottlenecks", true}}) {
    SCOPED_TRACE(name);
    const Graph graph = samples::named(name);
    const Plan plan = samples::plan_of(graph, Arithmetic::f16, target_for(Tier::mma));
    const Switch discrete("ANYBATCH_CUDA_CARD", "a100");
    const auto compile_within = [&](int64_t max_memory) {
      return make_backend(0, {available_threads(), max_memory})->compile(plan, false, {});
    };
    int64_t least = 0;
    try {
      compile_within(1);
    } catch (const Error& error) {
      if (error.kind() == ErrorKind::device) GTEST_SKIP() << error.message();
      const std::string message = error.what();
      least = std::stoll(message.substr(message.find(" need ") + 6));
    }
    ASSERT_GT(least, 1);
    const samples::Rows copied = samples::run(*compile_within(least), graph, 0, 3);

    const Switch integrated("ANYBATCH_CUDA_CARD", "orin");
    const samples::Rows rows = samples::run(*compile_within(0), graph, 0, 40);
    const auto executable = compile_within(0);
    // A graph is replayed on other samples, and then again after the pinned memory has grown and moved.
    for (const auto& [first, count] : {std::pair{0, 2}, {2, 2}, {4, 2}, {0, 40}, {6, 2}, {8, 2}})
      samples::expect_same_bits(samples::run(*executable, graph, first, count), rows, first);
    samples::expect_close(rows, copied, samples::tolerance_of(Arithmetic::f16));

    const auto run_within_least = [&] { return samples::run(*compile_within(least), graph, 0, 3); };
    if (is_reread) {
      EXPECT_THAT(run_within_least, testing::ThrowsMessage<Error>(testing::HasSubstr("max_memory")));
    } else {
      samples::expect_same_bits(run_within_least(), rows);
    }
  }
}

/// The imitation on the CPU rounds the same operands.
TEST_P(OnGpu, Bf16GivesWhatItsImitationDoesAndKeepsTheBatchRule) {
  const double tolerance = 8 * samples::tolerance_of(Arithmetic::f16);  // It has three bits fewer.
  if (!GetParam().multiplies) GTEST_SKIP() << "has no products of floats";
  const Plan imitation = samples::plan_of(graph, Arithmetic::bf16, {});
  const samples::Rows expected = samples::run(*cpu::make_backend({})->compile(imitation, false, {}), graph, 0, batch);
  for (const char* card : {"a100", "h100"}) {
    SCOPED_TRACE(card);
    const Switch imitated("ANYBATCH_CUDA_CARD", card);
    if (!can_imitate()) continue;
    const auto executable = compile(samples::plan_of(graph, Arithmetic::bf16, make_backend(0, {})->target()));
    const samples::Rows rows = samples::run(*executable, graph, 0, batch);
    samples::expect_close(rows, expected, tolerance);
    samples::expect_same_bits(samples::run(*executable, graph, 5, 1), rows, 5);
  }
}

/// Light enough for compute-sanitizer's racecheck.
TEST_P(OnGpu, OneSampleGivesTheReference) {
  const auto executable = compile(samples::plan_of(graph, arithmetics().front(), make_backend(0, {})->target()));
  samples::expect_close(samples::run(*executable, graph, 0, 1), samples::evaluate_each(graph, 0, 1),
                        samples::tolerance_of(arithmetics().front()));
}

TEST_P(OnGpu, SizesGivenAtLaunchAndSmallPartsChangeNoBit) {
  const Plan plan = samples::plan_of(graph, Arithmetic::f16, make_backend(0, {})->target());
  const samples::Rows rows = samples::run(*compile(plan), graph, 0, batch);
  samples::expect_same_bits(samples::run(*compile(plan, true), graph, 0, batch), rows);
  samples::expect_same_bits(
      samples::run(*compile(plan, false, 2 * weight_bytes(plan) + 5 * bytes_per_sample(plan)), graph, 0, batch), rows);
}

TEST_P(OnGpu, EveryVariantThatTheTunerMayChooseGivesTheSameBits) {
  constexpr int large_batch = 150;  // So that each block takes several tiles and the ring of stages wraps.
  for (const auto& [card, arithmetic] : {std::pair{"h100", Arithmetic::f16},
                                         {"h100", Arithmetic::tf32},
                                         {"a100", Arithmetic::f16},
                                         {"rtx-4090", Arithmetic::f32},
                                         {"rtx-2080", Arithmetic::f16},
                                         {"xavier-nx", Arithmetic::f16}}) {
    SCOPED_TRACE(card);
    const Switch imitated("ANYBATCH_CUDA_CARD", card);
    if (!can_imitate()) continue;
    const Gpu gpu = card_named(card).gpu();
    const Plan plan = samples::plan_of(graph, arithmetic, target_for(gpu));
    const Setting setting(plan, gpu, false);
    std::vector<std::unique_ptr<Backend>> backends;  // One for each number that a variant has.
    for (std::size_t kernel = 0; kernel < plan.kernels.size(); ++kernel) {
      std::size_t count = 0;
      for (const Candidates& candidates : candidates_for(kernel, setting)) count += candidates.variants.size();
      while (backends.size() < count) {
        const Switch forced("ANYBATCH_CUDA_VARIANT", std::to_string(backends.size()));
        backends.push_back(make_backend(0, {available_threads()}));
      }
    }
    std::vector<std::unique_ptr<Executable>> executables(backends.size());
    parallel_for(std::ssize(backends), [&](int64_t i) { executables[i] = backends[i]->compile(plan, false, {}); });
    const samples::Rows rows = samples::run(*executables.front(), graph, 0, large_batch);
    const std::vector<bool> failures = samples::failures_among_loud_samples(*executables.front(), graph, large_batch);
    for (int quiet = 0; quiet < large_batch; ++quiet) EXPECT_TRUE(quiet % 3 == 1 || !failures[quiet]) << quiet;
    for (const auto& executable : executables) {
      SCOPED_TRACE(testing::PrintToString(executable->kernel_names(1)));
      samples::expect_same_bits(samples::run(*executable, graph, 0, large_batch), rows);
      samples::expect_same_bits(samples::run(*executable, graph, 9, 1), rows, 9);
      EXPECT_EQ(samples::failures_among_loud_samples(*executable, graph, large_batch), failures);
    }
  }
}

const auto name_of_sample = [](const testing::TestParamInfo<samples::Sample>& sample) { return sample.param.name; };
INSTANTIATE_TEST_SUITE_P(Cuda, CudaSource, testing::ValuesIn(samples::all()), name_of_sample);
INSTANTIATE_TEST_SUITE_P(Cuda, OnGpu, testing::ValuesIn(samples::all()), name_of_sample);

}  // namespace
}  // namespace anybatch::cuda
