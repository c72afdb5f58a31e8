#pragma once

#include "graph/element.hpp"
#include "passes/fuse/storage.hpp"

namespace anybatch::fusion {

/// The loops of a kernel, and the element of its value that each iteration computes.
struct Loops {
  Sizes sizes;
  int inner = 0;
  Index at;
};

/// Whether each element of `value` comes from the same element of stored values, and from what is broadcast to them.
bool is_elementwise_from_buffers(const Value& value, const Storage& storage);

/// A loop for each axis.
Loops plain_loops(const Value& value);

/// The loops in which most of what `value` is computed from can be inlined. They split any axes that a reshape on the
/// way has merged, and the inner ones are those of the nearest reduction.
Loops loops_for(const Value& value, const Storage& storage);

}  // namespace anybatch::fusion
