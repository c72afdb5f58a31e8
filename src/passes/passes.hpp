#pragma once

#include "passes/pipeline.hpp"
#include "plan/target.hpp"

// One pass a file. pipeline.cpp lists them in order.
namespace anybatch {

/// Whether the operands of such a product are rounded where they are stored, which on a GPU is in 16 bits.
inline bool has_half_operands(Arithmetic arithmetic, const Target& target) {
  return arithmetic == Arithmetic::f16 ||
         (arithmetic == Arithmetic::bf16 && target.multiplies_bf16 && target.stores_half);
}

/// The size of a convolution's operands as the tensor cores take them, or 0 if they do not run it.
int64_t tensor_core_bytes(const Value& conv, const Target& target);

/// Turns each softmax, norm, GELU and attention that the model spells out into its composite operator.
Graph with_composites_recognised(const Graph& graph);

/// A product with one constant matrix is a 1x1 convolution, so back ends need one tuned kernel for both.
Graph with_matmuls_as_convs(const Graph& graph);

/// Strength reduction, which may change the last bit: a scale of a product's operand moves to its result, some
/// divisions become multiplications, and a large pool becomes separable.
Graph with_cheaper_forms(const Graph& graph);

/// Computes a reduction along axes that a reshape has merged, and the elementwise work round it, with those axes apart.
Graph with_merged_axes_apart(const Graph& graph);

/// Layout propagation: computes each value in the axis order that its operands already have in memory. The transposes
/// around convolutions then cancel, and what lies between them is channels-last too.
Graph with_layouts_followed(const Graph& graph);

/// Moves zero padding before a convolution, and constant scales and shifts after it (batch norm), into it.
Graph with_constants_folded_into_convs(const Graph& graph);

/// Moves a power of two from the weights of an f16 residual branch to its epilogue, where a tiny layer scale has made
/// them too small for f16.
Graph with_tiny_weights_scaled(const Graph& graph, const ArithmeticChoice& choice);

/// Sets the arithmetic of each float product. One whose constants 16 bits cannot hold stays in f32.
Graph with_arithmetic(const Graph& graph, const ArithmeticChoice& choice);

/// Computes only the rows that are read, as where a classifier takes one token of its last layer.
Graph with_unread_rows_dropped(const Graph& graph);

/// Has each convolution whose operands are scaled E4M3 numbers multiply their codes, if the target can.
Graph with_fp8_products(const Graph& graph, const Target& target);

/// Expands the composite operators that the target has no kernel for, and the attentions that have `obstacles`, to
/// which it adds the target's own.
Graph with_composites_expanded(const Graph& graph, const Target& target, Obstacles& obstacles);

/// Where the target cannot multiply bf16, rounds the operands and multiplies them in tf32, which holds them exactly.
Graph with_bf16_imitated(const Graph& graph, const Target& target);

/// Builds a concat that extends an earlier one, as each of a DenseNet's does, from that one. They then share a buffer.
/// One that only rearranges a tensor becomes elementwise work or a gather. Elementwise work on a concat of
/// convolutions moves into their epilogues.
Graph with_cheaper_concats(const Graph& graph);

/// Has a product read the keys or values that several heads share where they lie, instead of a copy for each head.
Graph with_shared_heads_in_place(const Graph& graph);

/// Pads an attention's heads to the alignment that the target's fused kernel needs.
Graph with_aligned_heads(const Graph& graph, const Target& target);

/// Merges the small groups of a convolution block-diagonally, to fill the tensor cores' tiles. Elsewhere, a depthwise
/// convolution with a multiplier becomes a plain depthwise one of repeated channels. A wide one along a line is turned
/// upright.
Graph with_small_groups_widened(const Graph& graph, const Target& target);

/// Split-K: does a product with a long K and few results as one product for each run of K, and their sum.
Graph with_long_products_split(const Graph& graph);

/// Does a reduction in two stages where one would leave most of a GPU, or of each vector, idle.
Graph with_reductions_staged(const Graph& graph, const Target& target);

/// Merges products of one 8-bit or 16-bit input into one GEMM along N, such as an attention's queries, keys and values.
Graph with_siblings_joined(const Graph& graph);

/// Merges two 1x1 convolutions that are added, such as a residual block's last and its shortcut, into one GEMM along K.
/// Neither result is then stored.
Graph with_shortcuts_joined(const Graph& graph);

/// Pads the input channels of each convolution to the alignment that the target's loads need, where it can by making
/// the layers before it wider.
Graph with_aligned_channels(const Graph& graph, const Target& target);

/// Chooses the values that get a buffer, and writes one kernel for each with all else fused in. An attention
/// takes in the product of its queries and keys, or is expanded if it cannot.
Plan fuse(const Graph& graph, const Target& target);

/// Which buffers are to be rounded to 16 bits: the operands of such products, and those f16 results that safely fit.
std::vector<bool> narrow_buffers(const Plan& plan);
/// Stores those so, and for f16 adds overflow checks.
Plan with_narrow_storage(Plan plan, const Target& target);

/// Adds a check to each kernel whose results are rounded to f16, unless they provably fit.
Plan with_overflow_checks(Plan plan, const std::vector<bool>& narrow);

/// Writes out the sum over each small window of a pool, so that its kernel has no reduction.
Plan with_windows_unrolled(Plan plan);

/// Shrinks the constant indices by which an attention gathers its biases, as far as they repeat.
Plan with_small_index_tables(Plan plan);

/// Splits the keys of a kernel::Attention that has few queries and many keys, and adds a kernel that merges the runs.
Plan with_attention_split(Plan plan);

/// For a Target that `has_softmax`: makes one kernel::Attention, in f32, of two products and the softmax between them.
Plan with_attention_joined(Plan plan);

/// Adds a kernel that finds the tiles of an attention's scores which its mask hides, or is the same throughout.
Plan with_tile_kinds(Plan plan);

/// Drops each loop nest that stores what an earlier one did.
Plan without_repeats(Plan plan);

}  // namespace anybatch
