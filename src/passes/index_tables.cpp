// A bias that is gathered by relative position has an index of 8 bytes for each score, which would be most of what the
// attention reads. But such indices repeat for each head and along each diagonal, apart from a constant step. That step
// moves into the strides of the load that they serve, and what is left of them stays in the L1 cache.
#include <algorithm>
#include <numeric>

#include "passes/passes.hpp"

namespace anybatch {
namespace {

/// Of what is gathered from, so that an index less a few slopes fits 32 bits.
constexpr int64_t most_elements = 1 << 27;

/// The indices as a nest's loops read them.
class Indices {
 public:
  Indices(const Tensor& all, const Affine& at, const Sizes& loops)
      : all_(all.values<int64_t>()), offset_(at.offset), strides_(at.strides), loops_(loops) {}

  int64_t at(const Shape& counters) const {
    int64_t position = offset_;
    for (std::size_t loop = 0; loop < loops_.size(); ++loop) position += counters[loop] * strides_[loop];
    return all_[position];
  }

  /// What one step along all the loops `along` adds to an index, if that is the same everywhere.
  std::optional<int64_t> slope(const Axes& along) const {
    Shape starts = loops_;
    for (const int loop : along) --starts[loop];
    std::optional<int64_t> found;
    const bool is_constant = holds_for_all(starts, [&](Shape& counters) {
      const int64_t before = at(counters);
      for (const int loop : along) ++counters[loop];
      const int64_t rise = at(counters) - before;
      for (const int loop : along) --counters[loop];
      return std::exchange(found, rise).value_or(rise) == rise;
    });
    return is_constant ? std::optional(found.value_or(0)) : std::nullopt;
  }

  /// From here on the loop has only its first iteration.
  void drop(int loop) { loops_[loop] = 1; }
  const Shape& loops() const { return loops_; }

  template <class Test>
  static bool holds_for_all(const Shape& loops, Test test) {
    Shape counters(loops.size(), 0);
    for (int64_t left = element_count(loops); left > 0; --left) {
      if (!test(counters)) return false;
      for (std::size_t loop = loops.size(); loop-- > 0 && ++counters[loop] == loops[loop];) counters[loop] = 0;
    }
    return true;
  }

 private:
  std::span<const int64_t> all_;
  int64_t offset_;
  Strides strides_;
  Shape loops_;
};

/// An index is `slopes` times the counters, plus the element of `table` at `at`.
struct Parts {
  Strides slopes;
  Tensor table;
  Affine at;
};

Parts parts_of(Indices indices) {
  const int keys = static_cast<int>(indices.loops().size()) - 1;
  const int queries = keys - 1;
  Strides slopes(keys + 1, 0);
  for (int loop = 0; loop <= keys; ++loop) {
    if (const std::optional<int64_t> slope = indices.slope({loop})) {
      slopes[loop] = *slope;
      indices.drop(loop);
    }
  }
  Shape shape = indices.loops();
  const int64_t diagonal = indices.slope({queries, keys}).value_or(most_elements);
  const bool has_diagonals =
      std::min(shape[queries], shape[keys]) > 1 && std::abs(diagonal) * shape[queries] < most_elements;
  const int64_t offset = has_diagonals ? std::exchange(shape[queries], 1) - 1 : 0;
  shape[keys] += offset;
  Strides strides = dense_strides(shape);
  for (int loop = 0; loop <= keys; ++loop) strides[loop] *= shape[loop] > 1 ? 1 : 0;
  if (has_diagonals) std::tie(slopes[queries], strides[queries]) = std::pair(diagonal, -1);

  Tensor table(DType::i32, {element_count(shape)});
  const std::span<std::int32_t> rests = table.mutable_values<std::int32_t>();
  Indices::holds_for_all(indices.loops(), [&](const Shape& counters) {
    const auto times = [&](const Strides& by) {
      return std::inner_product(by.begin(), by.end(), counters.begin(), int64_t{0});
    };
    rests[offset + times(strides)] = static_cast<std::int32_t>(indices.at(counters) - times(slopes));
    return true;
  });
  return {slopes, table, {offset, Sizes(strides.begin(), strides.end())}};
}

/// The load of a step's constant indices, if it has such.
const step::Load* indices_of(const Step& step, const LoopNest& nest, const Plan& plan) {
  const auto* data = std::get_if<step::Load>(&step.action);
  if (data == nullptr || step.operands.empty()) return nullptr;
  const auto* load = std::get_if<step::Load>(&nest.steps[step.operands[0]].action);
  if (load == nullptr || !load->guards.empty() || !nest.steps[step.operands[0]].operands.empty()) return nullptr;
  const bool applies = plan.buffers[load->from.buffer].role == Buffer::Role::constant &&
                       !load->from.at.offset.is_free() &&
                       !tends_to_exceed(plan.buffers[data->from.buffer].elements, most_elements);
  return applies ? load : nullptr;
}

LoopNest with_small_tables(const LoopNest& nest, Plan& plan) {
  LoopNest result = nest;
  result.steps.clear();
  const auto put = [&](Step step) {
    result.steps.push_back(std::move(step));
    return static_cast<int>(result.steps.size()) - 1;
  };
  std::vector<int> numbers;
  for (Step step : nest.steps) {
    const step::Load* indices = indices_of(step, nest, plan);
    for (int& operand : step.operands) operand = numbers[operand];
    if (indices != nullptr) {
      const Parts parts = parts_of({plan.buffers[indices->from.buffer].constant, indices->from.at, nest.loops});
      const Access table{static_cast<int>(plan.buffers.size()), parts.at};
      plan.buffers.push_back({Buffer::Role::constant, DType::i32, parts.table.size(), true, parts.table});
      step.operands[0] = put({ScalarOp::cast, DType::i64, {put({step::Load{table}, DType::i32})}});
      Sizes& strides = std::get<step::Load>(step.action).from.at.strides;
      for (std::size_t loop = 0; loop < strides.size(); ++loop) strides[loop] += parts.slopes[loop];
    }
    numbers.push_back(put(std::move(step)));
  }
  return without_unused_steps(std::move(result));
}

}  // namespace

Plan with_small_index_tables(Plan plan) {
  const std::vector<int> readers_before = count_readers(plan);
  for (Kernel& kernel : plan.kernels) {
    auto* attention = std::get_if<kernel::Attention>(&kernel.work);
    if (attention != nullptr && !is_free(attention->scores.epilogue.loops))
      attention->scores.epilogue = with_small_tables(attention->scores.epilogue, plan);
  }
  const std::vector<int> readers = count_readers(plan);
  for (std::size_t i = 0; i < readers_before.size(); ++i) {
    if (readers[i] == 0 && readers_before[i] > 0) plan.buffers[i] = {};
  }
  return plan;
}

}  // namespace anybatch
