#pragma once

#include "cuda/generate/candidates.hpp"

// How a loop nest is shared among threads. A thread takes a pack of adjacent elements at a time, as SIMD lanes; where
// the nest reduces, a team of threads shares the inner loops. Both depend only on the sizes of one sample, so the order
// of sums does not change with the batch. Nor do they depend on what a free size comes to, so a term's place in the
// order follows from its position alone.
namespace anybatch::cuda {

/// The widest vector load or store.
constexpr int64_t pack_bytes = 16;
/// A reduction of this many terms is long: a team may share it, and a thread takes fewer lanes of it.
constexpr int64_t long_reduction = 32;

/// A digit of a team's number. Each of its `count` values advances an outer loop by `step` iterations.
struct Digit {
  int loop = 0;
  Size count = 1;
  int64_t step = 1;
};

struct Division {
  Shape lanes;              ///< For each loop, how many iterations a thread takes at once.
  bool along_rows = false;  ///< Whether lanes run along the inner loops.
  int64_t threads = 0;
  int64_t members = 1;
  int64_t spacing = 1;  ///< From a member of a team to the next, in threads.
  Size outer_packs = 1;
  Size inner_packs = 1;
  std::vector<Digit> digits;  ///< The one that changes fastest comes first.
  bool overshoots = false;    ///< Whether the first one's loop is counted past its end. A team is then one thread.
};

Division divide(const LoopNest& nest, const Plan& plan);

}  // namespace anybatch::cuda
