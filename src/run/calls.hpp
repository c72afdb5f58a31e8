#pragma once

#include <map>
#include <string>
#include <vector>

#include "onnx/stages.hpp"
#include "run/gpu_access.hpp"

// A call is one evaluation of the model as it was exported. It serves one sample, or k if the model's batch is fixed
// at k, and goes by the number of its first sample.
namespace anybatch::engine {

/// Calls that have the same input types, and so the same plan.
struct Group {
  std::vector<int64_t> calls;
  std::vector<onnx::StageInput> signature;
  /// A row for each call, or a single row for an input that they share.
  std::vector<Tensor> inputs;
  GpuAccess gpu;
  /// If not empty, where the model's only stage writes its outputs.
  std::vector<Tensor> outputs;
  /// Whether the caller only wants that stage queued on the stream, so that no call of it can be run again.
  bool is_only_queued = false;
};

/// What some calls gave for one result: a row each.
struct Piece {
  std::vector<int64_t> calls;
  Tensor values;
};

/// By the name of the result. Together, a result's pieces hold each call once.
using Results = std::map<std::string, std::vector<Piece>>;

}  // namespace anybatch::engine
