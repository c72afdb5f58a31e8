// A few queries over many keys, as in a decoder's step, would keep one block busy for each head. So runs of keys are
// attended to side by side and then merged. The runs start at fixed positions, so no length changes the order of a sum.
#include <algorithm>
#include <bit>
#include <limits>

#include "passes/passes.hpp"

namespace anybatch {
namespace {

constexpr int64_t most_queries = 16;
constexpr int64_t fewest_keys = 512;
constexpr int64_t shortest_run = 128;
/// A warp takes several times as long over keys of 32 bits. So those are split until all heads together have this many
/// queries, in runs that lengthen with that number.
constexpr int64_t most_rows_of_32_bits = 4096;
constexpr int64_t rows_for_each_key = 8;

/// 0 if it is not worth splitting.
int64_t run_length(const kernel::Attention& attention) {
  const Sizes& loops = attention.mix.epilogue.loops;
  const Size queries = loops[loops.size() - 2];
  if (queries.is_free() || !tends_to_exceed(attention.mix.depth, fewest_keys - 1)) return 0;
  if (queries <= most_queries) return shortest_run;
  const Size rows = element_count(Sizes(loops.begin(), loops.end() - 1));
  const bool has_32_bits = attention.mix.arithmetic == Arithmetic::f32 || attention.mix.arithmetic == Arithmetic::tf32;
  if (!has_32_bits || rows.is_free() || rows > most_rows_of_32_bits) return 0;
  const auto whole = static_cast<int64_t>(std::bit_ceil(static_cast<std::uint64_t>(rows.number())));
  const int64_t length = std::max(shortest_run, whole / rows_for_each_key);
  return tends_to_exceed(attention.mix.depth, length) ? length : 0;
}

/// The steps that give the softmax's mix from the runs' `states`, whose last two loops are the columns and the runs.
std::vector<Step> merging_steps(const Access& states, Size width, bool zero_for_nan) {
  using enum ScalarOp;
  std::vector<Step> steps;
  const auto put = [&](decltype(Step::action) action, std::vector<int> operands = {}, DType dtype = DType::f32) {
    steps.push_back({std::move(action), dtype, std::move(operands)});
    return static_cast<int>(steps.size()) - 1;
  };
  const auto statistic = [&](int number) {
    Access from = states;
    from.at.offset = width + number;
    from.at.strides[from.at.strides.size() - 2] = 0;
    return put(step::Load{from});
  };
  const int zero = put(literal(DType::f32, 0));
  const int largest = statistic(0);
  const int top = put(step::Reduce{ReduceOp::max}, {largest});
  const int is_masked =
      put(equal, {top, put(literal(DType::f32, -std::numeric_limits<double>::infinity()))}, DType::boolean);
  const int weight = put(exp, {put(sub, {largest, put(select, {is_masked, zero, top})})});
  const int total = put(step::Reduce{ReduceOp::sum}, {put(mul, {weight, statistic(1)})});
  const int sum = put(step::Reduce{ReduceOp::sum}, {put(mul, {weight, put(step::Load{states})})});
  const int mixed = put(div, {sum, total});
  if (zero_for_nan) put(select, {put(less, {zero, total}, DType::boolean), mixed, zero});
  return steps;
}

/// The attention's epilogue with one more loop, over the runs, and the merged states for its accumulator.
LoopNest merging_nest(const kernel::Attention& attention, const Access& states, Size splits) {
  LoopNest nest = attention.mix.epilogue;
  const std::vector<Step> epilogue =
      std::exchange(nest.steps, merging_steps(states, nest.loops.back(), attention.zero_for_nan));
  const int mixed = static_cast<int>(nest.steps.size()) - 1;
  nest.loops.emplace_back(2);
  nest.inner_loops = 1;
  nest.store.at.strides.emplace_back(0);
  std::vector<int> numbers;
  for (Step step : epilogue) {
    for (int& operand : step.operands) operand = numbers[operand];
    for (Affine* at : affines_of(step)) at->strides.emplace_back(0);
    const bool is_sum = std::holds_alternative<step::Accumulator>(step.action);
    numbers.push_back(is_sum ? mixed : static_cast<int>(nest.steps.size()));
    if (!is_sum) nest.steps.push_back(std::move(step));
  }
  // The count of runs comes last, since asking whether it is 1 would give short caches a plan of their own.
  nest = with_fewest_loops(std::move(nest));
  nest.loops.back() = splits;
  return nest;
}

}  // namespace

Plan with_attention_split(Plan plan) {
  for (Kernel& kernel : std::exchange(plan.kernels, {})) {
    auto* attention = std::get_if<kernel::Attention>(&kernel.work);
    const int64_t keys_per_split = attention != nullptr ? run_length(*attention) : 0;
    if (keys_per_split == 0) {
      plan.kernels.push_back(std::move(kernel));
      continue;
    }
    const Sizes loops = attention->mix.epilogue.loops;
    const Size splits = ceil_div(attention->mix.depth, keys_per_split);
    const Size state = loops.back() + kernel::split_statistics;
    Sizes shape = loops;
    shape.back() = splits * state;
    const Access rows{static_cast<int>(plan.buffers.size()), {0, dense_strides(shape)}};
    plan.buffers.push_back({Buffer::Role::scratch, DType::f32, element_count(shape)});

    Access states = rows;
    states.at.strides.push_back(state);
    Kernel merge{merging_nest(*attention, states, splits), kernel.origins};
    attention->keys_per_split = keys_per_split;
    attention->mix.epilogue = {loops, 0, {{step::Accumulator{}}}, rows};
    plan.kernels.push_back(std::move(kernel));
    plan.kernels.push_back(std::move(merge));
  }
  return plan;
}

}  // namespace anybatch
