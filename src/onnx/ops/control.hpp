#pragma once

#include "onnx/node_context.hpp"

// What the lowerings of Loop and Scan share with extents and nested plans.
namespace anybatch::onnx {

/// Thrown where a loop could be unrolled, but only by making a plan for each value of a free size.
struct FreeLength : NeedsValue {};

inline Error too_many_trips() { return unsupported("loops passed the limit of {} trips for one sample", max_trips); }

/// Whether the most trips that a Loop takes are a free size.
bool has_free_limit(const NodeContext& loop);
/// A Loop's trip number (input 0 of its body) or condition (1). They are scalars, but tf2onnx declares and uses them as
/// vectors.
Value as_declared(const Block& body, int i, const Value& x);

/// The way that a Scan goes through one of its inputs.
struct ScanPath {
  int axis = 0;
  bool is_backwards = false;
};
/// For scanned input number i, which has this rank.
ScanPath scan_input_path(const NodeContext& scan, std::size_t i, int rank);
/// Scanned output number i, from what the trips gave along the first axis of x.
Value scan_output(const NodeContext& scan, std::size_t i, const Value& x);

}  // namespace anybatch::onnx
