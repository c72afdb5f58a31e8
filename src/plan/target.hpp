#pragma once

#include <cstddef>
#include <cstdint>

namespace anybatch {

/// A GPU's depthwise kernel holds a row of the window in registers, up to this width. It takes any height.
constexpr std::int64_t widest_depthwise_window = 15;

/// What the passes need to know of a back end.
struct Target {
  /// Whether f16 values are kept in f16 buffers. If not, they are rounded at the same places and kept as f32, and so
  /// are the weights of f16 convolutions.
  bool stores_half = false;
  /// The alignment, in bytes, of the input rows of an ungrouped f16 or 8-bit convolution.
  std::int64_t row_alignment = 1;
  /// Whether it takes kernel::Attention.
  bool fuses_attention = false;
  /// Whether it has a kernel for 16-bit convolutions in small groups.
  bool has_small_groups = false;
  /// Whether one block runs an op::Recurrence, and so reads all its weights again at each step.
  bool rereads_recurrent_weights = false;
  /// How many kernels it may run in one launch. plan/lifetimes.cpp says which may follow which.
  std::size_t longest_joint = 1;
  /// Whether one large product beats several small ones. A CPU has no launches to save, and keeps a sample in cache.
  bool joins_products = false;
  /// Whether the Columns that a kernel::Conv reads and writes must have a `first` and a `pitch` that are not free.
  bool needs_fixed_columns = false;
  /// How many long rows keep it busy. Fewer are cut into chunks before they are reduced.
  std::int64_t rows_at_once = 16;
  /// Whether it has so many threads that one sample needs its long sums cut, those of products too, to occupy them.
  bool has_many_threads = false;
  /// Whether a large sort needs memory in the arena.
  bool sorts_in_arena = false;
  /// Whether it interprets loop nests. Nothing then unrolls their short loops, which are mostly overhead.
  bool interprets_nests = false;
  /// Whether it takes a kernel::Conv whose weights are lazy.
  bool takes_lazy_weights = false;
  /// Whether it takes a bf16 convolution with an even number of channels in each group, and itself rounds the operands.
  /// One that `stores_half` takes any bf16 product, with its operands stored as those of an f16 one are.
  bool multiplies_bf16 = false;
  /// Whether its loop nests take ScalarOp::gelu and gelu_tanh.
  bool has_gelu = false;
  /// Whether it has a kernel for the softmax of f32 rows, and for its logarithm.
  bool has_softmax = false;
  /// Whether it takes ScalarOp::e4m3_code, and an ungrouped convolution of such codes.
  bool multiplies_fp8 = false;
};

}  // namespace anybatch
