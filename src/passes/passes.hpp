#pragma once

#include "passes/pipeline.hpp"
#include "plan/target.hpp"

// One pass a file. pipeline.cpp lists them in order.
namespace anybatch {

/// A product with one constant matrix is a 1x1 convolution, so back ends need one tuned kernel for both.
Graph with_matmuls_as_convs(const Graph& graph);

/// Strength reduction, which may change the last bit: a scale of a product's operand moves to its result, some
/// divisions become multiplications, and a large max pool becomes separable.
Graph with_cheaper_forms(const Graph& graph);

/// Layout propagation: computes each value in the axis order that its operands already have in memory. The transposes
/// around convolutions then cancel, and what lies between them is channels-last too.
Graph with_layouts_followed(const Graph& graph);

/// Moves zero padding before a convolution, and constant scales and shifts after it (batch norm), into it.
Graph with_constants_folded_into_convs(const Graph& graph);

/// Sets the arithmetic of each float product. One whose constants 16 bits cannot hold stays in f32.
Graph with_arithmetic(const Graph& graph, const ArithmeticChoice& choice);

/// Computes only the rows that are read, as where a classifier takes one token of its last layer.
Graph with_unread_rows_dropped(const Graph& graph);

/// Where the target cannot multiply bf16, rounds the operands and multiplies them in tf32, which holds them exactly.
Graph with_bf16_imitated(const Graph& graph, const Target& target);

/// Merges f16 products of the same input into one GEMM along N, such as an attention's queries, keys and values.
Graph with_siblings_joined(const Graph& graph);

/// Merges two 1x1 convolutions that are added, such as a residual block's last and its shortcut, into one GEMM along K.
/// Neither result is then stored.
Graph with_shortcuts_joined(const Graph& graph);

/// Pads the input channels of each convolution to the alignment that the target's loads need.
Graph with_aligned_channels(const Graph& graph, const Target& target);

/// Chooses the values that get a buffer, and writes one kernel for each with all else fused in.
Plan fuse(const Graph& graph, const Target& target);

/// Stores in f16 the operands of f16 products, and those of their results that safely fit. Adds overflow checks.
Plan with_narrow_storage(Plan plan, const Target& target);

/// Adds a check to each kernel whose results are rounded to f16, unless they provably fit.
Plan with_overflow_checks(Plan plan, const std::vector<bool>& narrow);

/// Fuses GEMM, softmax and GEMM into one attention kernel, if the target has one.
Plan with_attention_fused(Plan plan, const Target& target);
/// Splits the keys of a kernel::Attention that has few queries and many keys, and adds a kernel that merges the runs.
Plan with_attention_split(Plan plan);

}  // namespace anybatch
