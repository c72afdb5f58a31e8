// Exporters write a causal, windowed or padding mask in many ways, and it may depend on the input. So no pattern is
// matched: a kernel looks at the mask's values, once for all the heads and layers that share it.
#include <algorithm>

#include "passes/passes.hpp"
#include "plan/masks.hpp"

namespace anybatch {
namespace {

constexpr int64_t fewest_keys = 2 * attention_tile + 1;
/// Above any product of f16 queries and keys.
constexpr double largest_product = 1e12;

/// Whether a score only rises or only falls with its product, so that those of the two extremes bound it.
bool is_monotonic(const LoopNest& scores) {
  using enum ScalarOp;
  const std::vector<bool> follows = follows_product(scores);
  return follows.back() && std::ranges::all_of(scores.steps, [&](const Step& step) {
           const auto* op = std::get_if<ScalarOp>(&step.action);
           const auto count = std::ranges::count_if(step.operands, [&](int i) -> bool { return follows[i]; });
           if (op == nullptr || count == 0) return count == 0 && (op == nullptr || *op != wrap_index);
           constexpr std::array monotonic{cast, neg, tanh, add, sub, mul, fma, min, max, select};
           return count == 1 && is_float(step.dtype) &&
                  (*op == div ? follows[step.operands[0]] : std::ranges::count(monotonic, *op) > 0);
         });
}

/// Writes the nest that gives each tile its TileKind. Its outer loops are those of the scores, the last two counting
/// tiles, and its inner ones run over a tile. A loop along which the mask is the same has one iteration.
class KindWriter {
 public:
  explicit KindWriter(const LoopNest& scores) : scores_(scores), rank_(scores.loops.size()), varies_(rank_) {
    for (Step step : scores.steps) {
      for (const Affine* at : affines_of(step)) {
        for (std::size_t loop = 0; loop < rank_; ++loop)
          varies_[loop] = varies_[loop] || !identical(at->strides[loop], 0);
      }
    }
  }

  /// Whether the mask tells keys apart, and costs less to look at than the attention would.
  bool is_worthwhile() const {
    bool is_shared = false;
    for (std::size_t loop = 0; loop + 2 < rank_; ++loop)
      is_shared |= !varies_[loop] && !identical(scores_.loops[loop], 1);
    return varies_.back() && is_shared;
  }

  LoopNest nest() && {
    using enum ScalarOp;
    Sizes loops;
    for (std::size_t loop = 0; loop < rank_; ++loop) {
      const Size size = scores_.loops[loop];
      loops.push_back(!varies_[loop] ? Size(1) : loop + 2 < rank_ ? size : ceil_div(size, attention_tile));
    }
    Sizes strides = dense_strides(loops);
    for (std::size_t loop = 0; loop < rank_; ++loop) strides[loop] = varies_[loop] ? strides[loop] : Size();
    loops.insert(loops.end(), {varies_[rank_ - 2] ? attention_tile : 1, attention_tile});
    strides.insert(strides.end(), 2, 0);

    const std::vector<int> lowest = copy_scores(-largest_product, true);
    const std::vector<int> highest = copy_scores(largest_product, true);
    const std::vector<int> corner = copy_scores(0, false);
    const auto in_whole_tile = [&](int holds) {
      const int outside = put(bit_not, {put(step::Inside{edges()}, {}, DType::boolean)}, DType::boolean);
      const int counted = edges().empty() ? holds : put(bit_or, {holds, outside}, DType::boolean);
      return put(cast, {put(step::Reduce{ReduceOp::min}, {put(cast, {counted})})}, DType::boolean);
    };
    int is_same = put(literal(DType::boolean, 1), {}, DType::boolean);
    for (const int i : mask_steps(scores_))
      is_same = put(bit_and, {is_same, put(equal, {highest[i], corner[i]}, DType::boolean)}, DType::boolean);
    const int top = put(max, {lowest.back(), highest.back()});
    const int is_hidden = put(less, {top, put(literal(DType::f32, hidden_score))}, DType::boolean);
    const auto kind = [&](TileKind which) { return put(literal(DType::u8, static_cast<int>(which)), {}, DType::u8); };
    const int if_seen =
        put(select, {in_whole_tile(is_same), kind(TileKind::uniform), kind(TileKind::mixed)}, DType::u8);
    put(select, {in_whole_tile(is_hidden), kind(TileKind::hidden), if_seen}, DType::u8);
    return {loops, 2, std::move(steps_), {0, {0, strides}}};
  }

 private:
  /// From the loops of the scores to those of the nest. Unless it `moves`, it stays at each tile's first score.
  void tile(Affine& at, bool moves) const {
    for (const std::size_t loop : {rank_ - 2, rank_ - 1}) {
      at.strides.push_back(moves ? at.strides[loop] : Size());
      at.strides[loop] *= attention_tile;
    }
  }

  /// What holds within the scores, where their last tiles reach past them.
  std::vector<Bound> edges() const {
    std::vector<Bound> bounds;
    for (const std::size_t loop : {rank_ - 2, rank_ - 1}) {
      if (!varies_[loop] || known_divisor(scores_.loops[loop]) % attention_tile == 0) continue;
      Affine& position = bounds.emplace_back(Bound{{0, Sizes(rank_, 0)}, scores_.loops[loop]}).position;
      position.strides[loop] = 1;
      tile(position, true);
    }
    return bounds;
  }

  /// Steps that are there already are not repeated.
  int put(decltype(Step::action) action, std::vector<int> operands = {}, DType dtype = DType::f32) {
    Step step{std::move(action), dtype, std::move(operands)};
    const auto number = static_cast<int>(std::ranges::find(steps_, step) - steps_.begin());
    if (number == std::ssize(steps_)) steps_.push_back(std::move(step));
    return number;
  }

  /// Puts the steps of a score whose product is `product`, and gives their new numbers.
  std::vector<int> copy_scores(double product, bool moves) {
    std::vector<int> numbers;
    for (Step step : scores_.steps) {
      for (int& operand : step.operands) operand = numbers[operand];
      for (Affine* at : affines_of(step)) tile(*at, moves);
      if (auto* load = std::get_if<step::Load>(&step.action); load != nullptr && moves)
        std::ranges::copy(edges(), std::back_inserter(load->guards));
      if (std::holds_alternative<step::Accumulator>(step.action)) step.action = literal(DType::f32, product);
      numbers.push_back(put(std::move(step.action), std::move(step.operands), step.dtype));
    }
    return numbers;
  }

  const LoopNest& scores_;
  std::size_t rank_;
  std::vector<bool> varies_;  ///< For each loop of the scores, whether the mask does.
  std::vector<Step> steps_;
};

std::optional<LoopNest> nest_of_kinds(const kernel::Attention& attention) {
  const LoopNest& scores = attention.scores.epilogue;
  KindWriter writer(scores);
  if (attention.keys_per_split > 0 || !tends_to_exceed(attention.mix.depth, fewest_keys - 1) ||
      scores.steps.back().dtype != DType::f32 || !is_monotonic(scores) || !writer.is_worthwhile())
    return std::nullopt;
  return without_unused_steps(std::move(writer).nest());
}

}  // namespace

Plan with_tile_kinds(Plan plan) {
  for (Kernel& kernel : std::exchange(plan.kernels, {})) {
    auto* attention = std::get_if<kernel::Attention>(&kernel.work);
    if (std::optional<LoopNest> nest = attention != nullptr ? nest_of_kinds(*attention) : std::nullopt) {
      const Sizes tiles(nest->loops.begin(), nest->loops.end() - 2);
      nest->store.buffer = static_cast<int>(plan.buffers.size());
      plan.buffers.push_back({Buffer::Role::scratch, DType::u8, element_count(tiles)});
      attention->tile_kinds.emplace(nest->store).at.strides.resize(tiles.size());
      plan.kernels.push_back({std::move(*nest), kernel.origins});
    }
    plan.kernels.push_back(std::move(kernel));
  }
  return plan;
}

}  // namespace anybatch
