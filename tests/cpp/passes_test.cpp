#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>

#include "builder/composites.hpp"
#include "builder/functions.hpp"
#include "cpu/backend.hpp"
#include "cuda/backend.hpp"
#include "passes/passes.hpp"
#include "passes/pipeline.hpp"
#include "plan/lifetimes.hpp"
#include "sample_graphs.hpp"

namespace anybatch {
namespace {

constexpr Target hopper = cuda::target_for(cuda::Tier::wgmma);

int64_t count_kernels(const Plan& plan, std::string_view start) {
  return std::ranges::count_if(plan.kernels,
                               [&](const Kernel& kernel) { return summary_of(kernel).starts_with(start); });
}

/// Where the CPU has no bf16 instructions, this compares two imitations.
TEST(Passes, ImitateBf16AsTheCpuMultipliesIt) {
  const auto backend = cpu::make_backend({});
  for (const samples::Sample& sample : samples::all()) {
    if (!sample.multiplies) continue;
    SCOPED_TRACE(sample.name);
    const Graph graph = sample.make();
    const auto run = [&](const Target& target) {
      return samples::run(*backend->compile(samples::plan_of(graph, Arithmetic::bf16, target), false, {}), graph, 0, 2);
    };
    samples::expect_close(run({.row_alignment = hopper.row_alignment, .joins_products = true}), run(backend->target()),
                          samples::tolerance_of(Arithmetic::bf16));
  }
}

TEST(Passes, KeepTheMeaningOfEveryGraph) {
  const auto backend = cpu::make_backend({});
  for (const samples::Sample& sample : samples::all()) {
    const Graph graph = sample.make();
    const samples::Rows expected = samples::evaluate_each(graph, 0, 2);
    for (const Arithmetic arithmetic : {Arithmetic::f32, Arithmetic::f16}) {
      // The second has a GPU's rewrites, which are thus checked without one.
      for (const Target& target : {backend->target(), cpu::within_reach(hopper)}) {
        SCOPED_TRACE(sample.name + (arithmetic == Arithmetic::f16 ? " f16 " : " f32 ") +
                     (target.joins_products ? "as on a GPU" : ""));
        const auto executable = backend->compile(samples::plan_of(graph, arithmetic, target), false, {});
        samples::expect_close(samples::run(*executable, graph, 0, 2), expected, samples::tolerance_of(arithmetic));
      }
    }
  }
}

TEST(Passes, GatherBiasesInTheAttentionByOneIndexForEachDistance) {
  const Graph graph = samples::named("gathered_biases");
  const Plan plan = samples::plan_of(graph, Arithmetic::f32, {.fuses_attention = true});
  std::vector<int64_t> tables;
  for (const Buffer& buffer : plan.buffers) {
    if (buffer.dtype != DType::f32) tables.push_back(buffer.elements);
  }
  EXPECT_THAT(tables, testing::ElementsAre(75 * 75, 2 * 75 - 1, 2 * 192 - 1, 2 * 192 - 1));
  samples::expect_close(samples::run(*cpu::make_backend({})->compile(plan, false, {}), graph, 0, 2),
                        samples::evaluate_each(graph, 0, 2), samples::tolerance_of(Arithmetic::f32));
}

TEST(Passes, LeaveAResidualNetworkOnlyItsConvolutionsAndPools) {
  const Plan plan = samples::plan_of(samples::named("residual_network"), Arithmetic::f16, hopper);
  EXPECT_EQ(count_kernels(plan, "conv"), 8) << to_string(plan);
  EXPECT_EQ(count_kernels(plan, "reduce"), 2);
  EXPECT_EQ(count_kernels(plan, "map"), 1);  // The image, from planes of f32 to blocks of f16.
}

TEST(Passes, CheckForOverflowOnlyWhatHasNoBound) {
  const Value x = input({DType::f32, {1, 6, 6, 8}});
  const auto layer = [](const Value& image, unsigned seed) {
    return conv(image, constant(samples::random_tensor(DType::f32, {8, 3, 3, 8}, seed)), {});
  };
  const auto checks = [&](const Value& between, Arithmetic arithmetic = Arithmetic::f16) {
    return samples::plan_of({{x}, {layer(between, 2)}}, arithmetic, hopper).checks.size();
  };
  const Value sums = layer(x, 1);
  const Value zero = constant(to_tensor(literal(DType::f32, 0)));
  const Value relu = map(ScalarOp::max, {sums, zero});
  EXPECT_EQ(checks(relu), 2);  // The input, and what lies between the layers.
  EXPECT_EQ(checks(relu, Arithmetic::tf32), 0);
  EXPECT_EQ(checks(map(ScalarOp::min, {relu, zero + 6})), 1);
  EXPECT_EQ(checks(map(ScalarOp::tanh, {sums})), 1);
  EXPECT_EQ(checks(map(ScalarOp::tanh, {sums}) * 1e5), 2);
}

TEST(Passes, JoinAShortcutToItsBranchUnlessEitherResultIsNeeded) {
  const Value x = input({DType::f32, {2, 7, 5, 8}});
  const Value y = input({DType::f32, {2, 4, 3, 4}});
  const auto weights = [](const Shape& shape, unsigned seed) {
    return constant(samples::random_tensor(DType::f32, shape, seed));
  };
  const Value shortcut = conv(x, weights({16, 1, 1, 8}, 1), {{2, 2}});
  const Value sum = conv(y, weights({16, 1, 1, 4}, 2), {}) + weights({16}, 3) + shortcut;
  for (const Graph& graph : {Graph{{x, y}, {sum}}, Graph{{x, y}, {sum, shortcut}}}) {
    const Graph joined = with_shortcuts_joined(graph);
    EXPECT_EQ(std::ranges::count_if(topological_order(joined), is_product), std::ssize(graph.outputs));
    samples::expect_close(samples::evaluate_each(joined, 0, 2), samples::evaluate_each(graph, 0, 2), 1e-5);
  }
}

TEST(Passes, StoreTheShortcutOfTwoIntegerConvolutionsAsBytes) {
  const Value x = input({DType::u8, {1, 4, 4, 16}});
  const auto scaled = [&](unsigned seed) {
    return cast(conv(x, constant(samples::random_tensor(DType::i8, {16, 1, 1, 16}, seed)), {}), DType::f32) * 0.01;
  };
  const Value branch = scaled(1);
  const Value shortcut = saturate(scaled(2), DType::i8);
  const Plan plan = samples::plan_of({{x}, {saturate(branch + cast(shortcut, DType::f32) * 0.3, DType::u8)}},
                                     Arithmetic::f16, hopper);
  EXPECT_EQ(plan.arena_bytes, 4 * 4 * 16) << to_string(plan);
}

TEST(Passes, MakeOneKernelOfEachAttentionAndOneOfItsProjections) {
  const Plan plan = samples::plan_of(samples::named("attention"), Arithmetic::f16, hopper);
  EXPECT_EQ(count_kernels(plan, "attention"), 4) << to_string(plan);
  EXPECT_EQ(count_kernels(plan, "conv 1x1 96>288"), 1);
  EXPECT_EQ(count_kernels(plan, "map [37, 3, 32]"), 0);  // The heads are stored side by side, with no transpose.
}

/// The plan with each attention kernel as its two products and a softmax between them, which the CPU can run.
Plan with_attentions_apart(Plan plan) {
  const auto new_buffer = [&](const Sizes& shape) {
    plan.buffers.push_back({Buffer::Role::scratch, DType::f32, element_count(shape)});
    return Access{static_cast<int>(plan.buffers.size()) - 1, {0, dense_strides(shape)}};
  };
  for (const Kernel& kernel : std::exchange(plan.kernels, {})) {
    const auto* attention = std::get_if<kernel::Attention>(&kernel.work);
    if (attention == nullptr) {
      plan.kernels.push_back(kernel);
      continue;
    }
    kernel::MatMul scores = attention->scores;
    kernel::MatMul mix = attention->mix;
    const Sizes shape = scores.epilogue.loops;
    const Access from = scores.epilogue.store = new_buffer(shape);
    const Access weights = mix.a = new_buffer(shape);
    const Type rows{DType::f32, {element_count(shape) / mix.depth, mix.depth}};
    const op::Normalize softmax{op::Normalize::Kind::softmax, {1}};
    plan.kernels.insert(plan.kernels.end(),
                        {{scores}, {kernel::Ordered{softmax, {rows}, {from.buffer}, weights.buffer}}});
    if (attention->zero_for_nan) {
      const std::vector<Step> steps{{step::Load{weights}},
                                    {ScalarOp::equal, DType::boolean, {0, 0}},
                                    {literal(DType::f32, 0)},
                                    {ScalarOp::select, DType::f32, {1, 0, 2}}};
      plan.kernels.push_back({LoopNest{shape, 0, steps, mix.a = new_buffer(shape)}});
    }
    plan.kernels.push_back({mix});
  }
  plan.arena_bytes = Lifetimes(plan, 1).place(plan.buffers);
  return plan;
}

TEST(Passes, GiveAnAttentionKernelTheOperandsAndEpiloguesOfItsGraph) {
  Graph graph = samples::named("attention");
  graph.outputs.pop_back();  // Its keys are split, which only a GPU does.
  const Plan plan = samples::plan_of(
      graph, Arithmetic::f16, {.row_alignment = hopper.row_alignment, .fuses_attention = true, .joins_products = true});
  EXPECT_EQ(count_kernels(plan, "attention"), 3);
  samples::expect_close(
      samples::run(*cpu::make_backend({})->compile(with_attentions_apart(plan), false, {}), graph, 0, 2),
      samples::evaluate_each(graph, 0, 2), samples::tolerance_of(Arithmetic::f16));
}

TEST(Passes, ShareAndPadHeadsWithoutChangingAnAttention) {
  const Value x = input({DType::f32, {1, 5, 16}});
  const auto heads = [&](int64_t count, unsigned seed) {
    const auto weights = [&](const Shape& shape) { return constant(samples::random_tensor(DType::f32, shape, seed)); };
    const Value layer = pointwise_conv(x, weights({16, count * 12}) / 4.0) + weights({count * 12});
    return permute(reshape(layer, {1, 5, count, 12}), {0, 2, 1, 3});
  };
  // The queries are computed, so they are padded by a copy. The keys and values are padded in their weights.
  const Value scores = matmul(tanh(heads(6, 1)), transposed(repeat(heads(2, 2), 1, 3)));
  const Graph graph{{x}, {matmul(softmax(scores, {3}), repeat(heads(2, 3), 1, 3))}};
  const Graph in_f16 =
      with_arithmetic(with_composites_recognised(graph), [](const std::string&) { return Arithmetic::f16; });
  const Graph changed = with_aligned_heads(with_shared_heads_in_place(in_f16), hopper);
  for (const Value& value : topological_order(changed)) {
    if (is_product(value) && value.as<op::Conv>() == nullptr) {
      EXPECT_EQ(value.operand(1).operand(0).size(), 2 * 5 * 16) << to_string(changed);
    }
  }
  const auto evaluated = [](const Graph& composite) {
    Obstacles obstacles;
    return samples::evaluate_each(with_composites_expanded(composite, {}, obstacles), 0, 2);
  };
  samples::expect_close(evaluated(changed), evaluated(graph), 1e-5);
}

TEST(Passes, WriteConvolutionsStraightIntoTheirConcat) {
  const Value x = input({DType::f32, {1, 4, 4, 8}});
  const Value left = conv(x, constant(samples::random_tensor(DType::f32, {8, 1, 1, 8}, 1)), {});
  const Value right = conv(left, constant(samples::random_tensor(DType::f32, {3, 1, 1, 8}, 2)), {});
  const Plan plan = samples::plan_of({{x}, {concat({left, max(right, 0.0)}, 3)}}, Arithmetic::f32, {});
  EXPECT_EQ(plan.kernels.size(), 2) << to_string(plan);
  EXPECT_EQ(plan.arena_bytes, 0);
}

TEST(Passes, AlignADetectorsHeadAndCopyItOnce) {
  const Value x = input({DType::f32, {1, 8, 8, 8}});
  const Value head = conv(x, constant(samples::random_tensor(DType::f32, {15, 1, 1, 8}, 1)), {});
  const Value rows = map(ScalarOp::sigmoid, {reshape(permute(reshape(head, {64, 3, 5}), {1, 0, 2}), {192, 5})});
  const Graph graph{{x}, {rows}};
  const Plan plan = samples::plan_of(graph, Arithmetic::f32, {false, 16});
  EXPECT_EQ(count_kernels(plan, "conv 1x1 8>16"), 1) << to_string(plan);
  EXPECT_EQ(count_kernels(plan, "map"), 1);
  samples::expect_close(samples::run(*cpu::make_backend({})->compile(plan, false, {}), graph, 0, 2),
                        samples::evaluate_each(graph, 0, 2), samples::tolerance_of(Arithmetic::f32));
}

TEST(Passes, UpsampleBetweenConvolutionsWithoutLeavingChannelsLast) {
  const Value x = input({DType::f32, {1, 3, 5, 8}});
  const Value weights = constant(samples::random_tensor(DType::f32, {8, 1, 1, 8}, 1));
  const Value planes = reshape(permute(conv(x, weights, {}), {0, 3, 1, 2}), {1, 8, 3, 1, 5, 1});
  const Value larger = reshape(broadcast_to(planes, {1, 8, 3, 2, 5, 2}), {1, 8, 6, 10});
  const Graph graph{{x}, {conv(permute(larger, {0, 2, 3, 1}), weights, {})}};
  const Plan plan = samples::plan_of(graph, Arithmetic::f32, {});
  EXPECT_EQ(count_kernels(plan, "map"), 1) << to_string(plan);
  EXPECT_EQ(count_kernels(plan, "map [3, 2, 5, 2, 8]"), 1);
  samples::expect_close(samples::evaluate_each(simplify(graph), 0, 2), samples::evaluate_each(graph, 0, 2), 1e-5);
}

TEST(Passes, ComputeOnlyTheRowsThatAreRead) {
  const auto weights = [](const Shape& shape) { return constant(samples::random_tensor(DType::f32, shape, 1)); };
  const Value x = input({DType::f32, {1, 12, 8}});
  const Value mixed = pointwise_conv(x - mean(x, {1}), weights({8, 8})) + weights({12, 8});
  const Value y = mixed + pointwise_conv(mixed - mean(mixed, {2}), weights({8, 8}));
  const std::vector<std::pair<std::vector<Value>, int64_t>> outputs_and_rows{
      {{slice(y, 1, 0, 1)}, 1},
      {{slice(y, 1, 11, 3, -2)}, 5},
      {{slice(y, 1, 4, 1), exp(slice(mixed, 1, 4, 1))}, 1},
      {{slice(y, 1, 4, 1), slice(y, 1, 7, 2)}, 5},
      {{slice(exp(reshape(y, {16, 6})), 0, 1, 2)}, 3},
      {{slice(y, 1, 0, 1), y}, 12},
      {{slice(y, 2, 0, 1)}, 12},
      {{slice(exp(permute(y, {0, 2, 1})), 1, 3, 1)}, 12},
      {{slice(y - mean(y, {1}), 1, 3, 1)}, 12}};
  for (const auto& [outputs, rows] : outputs_and_rows) {
    const Graph graph{{x}, outputs};
    const Graph shorter = with_unread_rows_dropped(graph);
    SCOPED_TRACE(to_string(shorter));
    for (const Value& value : topological_order(shorter)) {
      if (is_product(value)) {
        EXPECT_EQ(value.dim(2), rows);
      }
    }
    samples::expect_close(samples::evaluate_each(shorter, 0, 2), samples::evaluate_each(graph, 0, 2), 1e-6);
  }
}

TEST(Passes, MakeOneKernelOfASoftmax) {
  const Value x = input({DType::f32, {3, 5, 70}});
  const Value e = exp(x - reduce(ReduceOp::max, x, {2}));
  EXPECT_EQ(samples::plan_of({{x}, {e / reduce(ReduceOp::sum, e, {2})}}, Arithmetic::f32, {}).kernels.size(), 1);
}

TEST(Passes, KeepInF32AProductWhoseWeightsF16CannotHold) {
  const Value x = input({DType::f32, {2, 8}});
  for (const double weight : {1e5, 1e-7}) {
    const Plan plan = samples::plan_of({{x}, {matmul(x, full(DType::f32, {8, 8}, weight))}}, Arithmetic::f16, hopper);
    EXPECT_EQ(precision_of(plan, plan.kernels.back()), "fp32");
  }
}

TEST(Passes, ReuseMemoryAlongAChainOfAnyLength) {
  const Value x = input({DType::f32, {1, 1024}});
  Value y = x;
  for (int i = 0; i < 20000; ++i) y = abs(y - 1);
  EXPECT_LE(samples::plan_of({{x}, {y}}, Arithmetic::f32, {}).arena_bytes, 2 * 4096);
}

}  // namespace
}  // namespace anybatch
