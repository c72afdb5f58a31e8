#pragma once

#include <cstdint>

// Far above what real models need. Each is refused by name when it is passed.
namespace anybatch::onnx {

constexpr int latest_opset = 29;
constexpr int max_rank = 32;
/// With every call of a function counted as the nodes of its body.
constexpr std::int64_t max_nodes = 1'000'000;
/// Of subgraphs and function calls within each other.
constexpr int max_depth = 32;
/// Of all the loops that one sample runs between two device stages.
constexpr std::int64_t max_trips = 100'000;

/// A tensor with more elements is data, even if a shape is computed from it.
constexpr std::int64_t max_decider_size = 16;

}  // namespace anybatch::onnx
