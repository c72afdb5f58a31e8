#pragma once

#include "passes/pipeline.hpp"

// One pass a file. pipeline.cpp lists them in order.
namespace anybatch {

/// A product with one constant matrix is a 1x1 convolution, so back ends need one tuned kernel for both.
Graph with_matmuls_as_convs(const Graph& graph);

/// Replaces work by cheaper work with the same result, but for a last bit: a scale of a product's operand moves to its
/// result, some divisions become multiplications, and a large max pool goes along rows and then along columns.
Graph with_cheaper_forms(const Graph& graph);

/// Computes each value in the axis order that its operands already lie in. The transposes around convolutions then
/// cancel, and what lies between them is channels-last too.
Graph with_layouts_followed(const Graph& graph);

/// Moves zero padding before a convolution, and constant scales and shifts after it (batch norm), into it.
Graph with_constants_folded_into_convs(const Graph& graph);

/// Sets the arithmetic of each float product. One whose constants f16 cannot hold stays in f32.
Graph with_arithmetic(const Graph& graph, const ArithmeticChoice& choice);

/// Computes only the rows that are read, as where a classifier takes one token of its last layer.
Graph with_unread_rows_dropped(const Graph& graph);

/// Makes one f16 product of those that read the same rows, such as an attention's queries, keys and values.
Graph with_siblings_joined(const Graph& graph);

/// Makes one convolution, of both inputs side by side, of two 1x1 ones that are added, as a residual block's last and
/// its shortcut are. Neither result is then stored.
Graph with_shortcuts_joined(const Graph& graph);

/// Gives each convolution input rows that the target can load whole.
Graph with_aligned_channels(const Graph& graph, const Target& target);

/// Chooses the values that get a buffer, and writes one kernel for each with all else fused in.
Plan fuse(const Graph& graph, const Target& target);

/// Stores in f16 what f16 products read, and those of their results that are safe there. Checks what may overflow.
Plan with_narrow_storage(Plan plan, const Target& target);

/// Has each kernel watch for results that are too large for the f16 that they become, unless none can be.
Plan with_overflow_checks(Plan plan, const std::vector<bool>& narrow);

/// Makes one kernel of a product, a softmax of its rows, and the product of that, if the target has such a kernel.
Plan with_attention_fused(Plan plan, const Target& target);

/// Places the scratch buffers so that those never alive together share memory.
Plan with_memory_planned(Plan plan, const Target& target);

}  // namespace anybatch
