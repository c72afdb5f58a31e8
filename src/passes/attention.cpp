// This pass matches kernels, where every exporter's way of scaling and masking has become the epilogue of Q x K^T.
#include "passes/attention.hpp"

#include <algorithm>

#include "graph/affine.hpp"
#include "passes/passes.hpp"

namespace anybatch {
namespace {

constexpr int64_t f16_per_16_bytes = 8;

/// A cursor for matching a pattern in a nest. A failed match gives an empty Term, which fails all further matches.
struct Term {
  const LoopNest* nest;
  int number;

  bool exists() const { return number >= 0; }
  const Step& step() const { return nest->steps[number]; }
  bool operator==(const Term& other) const { return exists() && number == other.number; }

  Term operand_of(const decltype(Step::action)& action, int operand = 0) const {
    return {nest, exists() && step().action == action ? step().operands[operand] : -1};
  }
};

struct Softmax {
  Access scores;
  bool zero_for_nan;
};

/// exp(x - max x) / sum(exp(x - max x)) over rows of `length`, perhaps stored as f16, and perhaps with NaN replaced by
/// 0.
std::optional<Softmax> as_softmax(const LoopNest& nest, Size length) {
  using enum ScalarOp;
  Term weights{&nest, static_cast<int>(nest.steps.size()) - 1};
  if (weights.operand_of(cast).exists()) weights = weights.operand_of(cast);
  const Term kept = weights.operand_of(select, 2);
  if (kept.exists()) {
    const Term is_number = weights.operand_of(select, 0).operand_of(bit_not);
    const bool gives_zero =
        weights.operand_of(select, 1).step().action == decltype(Step::action)(literal(DType::f32, 0));
    if (!gives_zero || is_number.operand_of(equal, 0) != kept || is_number.operand_of(equal, 1) != kept)
      return std::nullopt;
    weights = kept;
  }
  const Term power = weights.operand_of(div, 0);
  const Term shifted = power.operand_of(exp);
  const Term x = shifted.operand_of(sub, 0);
  if (weights.operand_of(div, 1).operand_of(step::Reduce{ReduceOp::sum}) != power ||
      shifted.operand_of(sub, 1).operand_of(step::Reduce{ReduceOp::max}) != x) {
    return std::nullopt;
  }
  const auto* load = std::get_if<step::Load>(&x.step().action);
  if (load == nullptr || !load->guards.empty() || !x.step().operands.empty() || nest.inner_loops != 1 ||
      !identical(nest.loops.back(), length) || !is_dense({nest.loops, load->from.at.strides, load->from.at.offset})) {
    return std::nullopt;
  }
  return Softmax{load->from, kept.exists()};
}

class AttentionFinder {
 public:
  explicit AttentionFinder(const Plan& plan)
      : plan_(plan), writers_(plan.buffers.size()), readers_(count_readers(plan)) {
    for (std::size_t i = 0; i < plan.kernels.size(); ++i) writers_[buffer_written(plan.kernels[i])].push_back(i);
  }

  struct Found {
    kernel::Attention attention;
    std::array<std::size_t, 2> absorbed;
  };

  std::optional<Found> ending_in(const Kernel& last) const {
    const auto* mix = std::get_if<kernel::MatMul>(&last.work);
    if (mix == nullptr) return std::nullopt;
    Sizes shape = mix->epilogue.loops;  // Of the scores.
    shape.back() = mix->depth;

    const auto middle = private_writer(mix->a, shape);
    const auto* nest = middle ? std::get_if<LoopNest>(&plan_.kernels[*middle].work) : nullptr;
    const auto softmax =
        nest != nullptr && is_whole(nest->store, nest->loops) ? as_softmax(*nest, mix->depth) : std::nullopt;
    const auto first = softmax ? private_writer(softmax->scores, nest->loops) : std::nullopt;
    const auto* scores = first ? std::get_if<kernel::MatMul>(&plan_.kernels[*first].work) : nullptr;
    if (scores == nullptr || !identical(scores->epilogue.loops, shape) || !is_whole(scores->epilogue.store, shape) ||
        std::ranges::count(buffers_read({mix->epilogue}), mix->a.buffer) > 0) {
      return std::nullopt;
    }
    return Found{{*scores, *mix, softmax->zero_for_nan}, {*first, *middle}};
  }

  /// Why what was found cannot be one kernel. Empty if it can.
  std::string obstacle_to(const kernel::Attention& attention, const Target& target) const {
    const kernel::MatMul& scores = attention.scores;
    const kernel::MatMul& mix = attention.mix;
    if (!target.fuses_attention) return "it needs Ampere or a later GPU";
    if (scores.arithmetic != Arithmetic::f16 || mix.arithmetic != Arithmetic::f16 ||
        plan_.buffers[mix.a.buffer].dtype != DType::f16) {
      return "it needs both products in fp16";
    }
    const Size width = mix.epilogue.loops.back();
    if (scores.depth.is_free() || width.is_free() || std::max(scores.depth, width) > kernel::widest_attention_head)
      return fmt::format("it takes heads of a fixed size up to {}", kernel::widest_attention_head);
    const std::size_t rank = mix.epilogue.loops.size();
    const bool is_aligned = has_rows(scores.a, rank - 1, scores.depth) && has_rows(scores.b, rank - 2, scores.depth) &&
                            has_rows(mix.b, rank - 1, width);
    return is_aligned ? "" : "it needs each head's queries, keys and values as contiguous rows, aligned to 16 bytes";
  }

 private:
  bool is_whole(const Access& access, const Sizes& loops) const {
    return is_dense({loops, access.at.strides, access.at.offset}) &&
           identical(element_count(loops), plan_.buffers[access.buffer].elements);
  }

  /// The kernel that fills a buffer which is read whole, by one kernel and nothing else.
  std::optional<std::size_t> private_writer(const Access& read, const Sizes& loops) const {
    const bool is_private = plan_.buffers[read.buffer].role == Buffer::Role::scratch && readers_[read.buffer] == 1 &&
                            writers_[read.buffer].size() == 1;
    return is_private && is_whole(read, loops) ? std::optional(writers_[read.buffer].front()) : std::nullopt;
  }

  /// Whether an operand is f16 with rows of `length` along loop `along`, as kernel::Attention needs them.
  bool has_rows(const Access& access, std::size_t along, Size length) const {
    const Buffer& buffer = plan_.buffers[access.buffer];
    Sizes on_grid = access.at.strides;
    const Size step = std::exchange(on_grid[along], length);
    on_grid.insert(on_grid.end(), {access.at.offset, buffer.sample_stride()});
    return buffer.dtype == DType::f16 && identical(step, 1) &&
           std::ranges::all_of(on_grid, [](Size number) { return known_divisor(number) % f16_per_16_bytes == 0; });
  }

  const Plan& plan_;
  std::vector<std::vector<std::size_t>> writers_;
  std::vector<int> readers_;
};

}  // namespace

std::map<std::size_t, std::string> unfused_attentions(const Plan& plan, const Target& target) {
  const AttentionFinder finder(plan);
  std::map<std::size_t, std::string> obstacles;
  for (const Kernel& kernel : plan.kernels) {
    if (const auto found = finder.ending_in(kernel))
      obstacles[found->absorbed.front()] = finder.obstacle_to(found->attention, target);
  }
  return obstacles;
}

Plan with_attention_fused(Plan plan, const Target& target) {
  if (!target.fuses_attention) return plan;
  const AttentionFinder finder(plan);
  std::vector<bool> is_absorbed(plan.kernels.size(), false);
  for (Kernel& kernel : plan.kernels) {
    const auto found = finder.ending_in(kernel);
    if (!found || !finder.obstacle_to(found->attention, target).empty()) continue;
    kernel.work = found->attention;
    for (const std::size_t i : found->absorbed) {
      is_absorbed[i] = true;
      kernel.origins.insert(kernel.origins.end(), plan.kernels[i].origins.begin(), plan.kernels[i].origins.end());
    }
  }
  for (std::size_t i = 0; Kernel & kernel : std::exchange(plan.kernels, {})) {
    if (!is_absorbed[i++]) plan.kernels.push_back(std::move(kernel));
  }
  return plan;
}

}  // namespace anybatch
