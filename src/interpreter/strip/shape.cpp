#include "interpreter/strip/shape.hpp"

#include <algorithm>
#include <cstdlib>
#include <limits>

#include "interpreter/strip/ops.hpp"

namespace anybatch::strip {
namespace {

// Rough costs in cycles.
constexpr double to_start_a_step = 25;
constexpr double to_start_a_row = 4;
constexpr double to_fold_a_row = 14;
constexpr double per_vector_element = 0.1;
constexpr double per_single_element = 1;
constexpr double per_cache_line = 6;

/// The tile size for a transpose, which reads along one loop and writes along the other.
constexpr int64_t transposing_side = 32;

/// The access pattern of a load or of the store.
struct Walk {
  const Affine* at = nullptr;
  /// The loops along which a gather's indices vary. Its reads are assumed to be scattered along those.
  std::vector<bool> jumps_along;

  int64_t distance(int loop) const {
    if (loop != no_loop && !jumps_along.empty() && jumps_along[loop]) return unit;
    return std::abs(stride_along(*at, loop));
  }
};

std::vector<Walk> walks_of(const LoopNest& nest) {
  std::vector<Walk> walks{{&nest.store.at, {}}};
  for (const Step& step : nest.steps) {
    const auto* load = std::get_if<step::Load>(&step.action);
    if (load == nullptr) continue;
    Walk& walk = walks.emplace_back(Walk{&load->from.at, {}});
    for (int loop = 0; !step.operands.empty() && loop < std::ssize(nest.loops); ++loop) {
      walk.jumps_along.push_back(varies_along(nest, loop, loop + 1)[step.operands[0]]);
    }
  }
  return walks;
}

/// The block size, at most `limit`, that cuts `size` into the fewest equal parts, so that the last is not tiny.
int64_t even_part(int64_t size, int64_t limit, int64_t multiple) {
  return std::min({size, limit, round_up(ceil_div(size, ceil_div(size, limit)), multiple)});
}

/// `tree_loop` is cut only between the trees of a sum.
Block block_along(const LoopNest& nest, const std::vector<Walk>& walks, int row_loop, int column_loop, int tree_loop) {
  const int64_t height = row_loop == no_loop ? 1 : nest.loops[row_loop].number();
  const bool transposes = std::ranges::any_of(
      walks, [&](const Walk& walk) { return walk.distance(row_loop) == 1 && walk.distance(column_loop) >= unit; });
  const int64_t column_step = column_loop == tree_loop ? terms_in_a_tree : unit;
  const int64_t row_step = row_loop != no_loop && row_loop == tree_loop ? std::min(terms_in_a_tree, height) : 1;
  const auto fitting = [](int64_t other_side, int64_t step) { return capacity / other_side / step * step; };
  const int64_t widest =
      transposes ? std::max(transposing_side, fitting(height, column_step)) : fitting(row_step, column_step);
  const int64_t columns = even_part(nest.loops[column_loop], widest, column_step);
  const int64_t rows = even_part(height, fitting(columns, row_step), row_step);
  return {rows > 1 ? row_loop : no_loop, column_loop, rows, columns};
}

double cost_per_element(const LoopNest& nest, const std::vector<Walk>& walks, const Block& block) {
  const auto rows = static_cast<double>(block.rows);
  const auto columns = static_cast<double>(block.columns);
  double cost = to_start_a_step * static_cast<double>(nest.steps.size() + walks.size()) / (rows * columns);
  if (block.column_loop >= nest.outer_loops()) cost += to_fold_a_row / columns;
  for (const Walk& walk : walks) {
    const int64_t across = walk.distance(block.column_loop);
    const int64_t down = walk.distance(block.row_loop);
    if (across == 0 && down == 0) continue;
    if (across <= 1) {
      const double starts = down == across * block.columns ? 0 : to_start_a_row / columns;
      cost += std::min(per_vector_element + starts, per_single_element);
    } else {
      cost += per_single_element;
    }
    // The share of each cache line that is fetched and not used.
    const double used = std::max(across == 0 || across >= unit ? 1 : columns, down == 0 || down >= unit ? 1 : rows);
    if (across != 0) cost += per_cache_line * std::max(0., 1 / used - 1. / unit);
  }
  return cost;
}

bool sums_floats(const LoopNest& nest) {
  return std::ranges::any_of(nest.steps, [](const Step& step) {
    const auto* reduce = std::get_if<step::Reduce>(&step.action);
    return reduce != nullptr && reduce->function == ReduceOp::sum && lane_type(step.dtype) == DType::f32;
  });
}

}  // namespace

Block best_block(const LoopNest& nest) {
  const std::vector<Walk> walks = walks_of(nest);
  const auto loops = static_cast<int>(nest.loops.size());
  const int tree_loop = sums_floats(nest) ? loops - 1 : no_loop;
  Block best;
  double least = std::numeric_limits<double>::infinity();
  // Innermost loops are tried first, so they win a tie.
  for (int column = loops - 1; column >= 0; --column) {
    for (int row = loops - 1; row >= no_loop; --row) {
      if (row == column || std::min(row, column) >= nest.outer_loops()) continue;
      if (tree_loop != no_loop && row != tree_loop && column != tree_loop) continue;
      const Block block = block_along(nest, walks, row, column, tree_loop);
      const double cost = cost_per_element(nest, walks, block);
      if (cost < least) {
        least = cost;
        best = block;
      }
    }
  }
  return best;
}

}  // namespace anybatch::strip
