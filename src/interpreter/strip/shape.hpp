#pragma once

#include "graph/loop_nest.hpp"

namespace anybatch::strip {

constexpr int no_loop = -1;

/// The tile of a nest's iterations that is computed at once: up to `rows` of one loop by `columns` of another. At most
/// one of the two is an inner (reduction) loop.
struct Block {
  int row_loop = no_loop;
  int column_loop = 0;
  int64_t rows = 1;
  int64_t columns = 1;

  int64_t turns_of(int loop) const {
    if (loop == column_loop) return columns;
    return loop == row_loop ? rows : 1;
  }
};

inline int64_t stride_along(const Affine& at, int loop) { return loop == no_loop ? 0 : at.strides[loop].number(); }

/// The block that is estimated to be fastest. A sum of floats is cut only at multiples of `terms_in_a_tree` along the
/// last loop, so its order is the same in any block.
Block best_block(const LoopNest& nest);

}  // namespace anybatch::strip
