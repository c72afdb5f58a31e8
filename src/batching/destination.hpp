#pragma once

#include "batching/batch.hpp"
#include "run/runner.hpp"

// A run's outputs in the memory that its caller asks for.
namespace anybatch::engine {

/// Throws unless each buffer is for an output, can be reached, and overlaps no input and no other buffer.
void check_destination(const Destination& destination, const BatchRule& rule, const Batch& batch);

/// Where `count` calls of a model's only stage should write, so that nothing needs copying afterwards.
std::vector<Tensor> outputs_in_place(const Destination& destination, const CompiledStage& stage, int64_t count,
                                     const GpuAccess& gpu);

/// Copies the outputs that are not yet where they belong, once all are known to fit.
Outputs deliver(const Outputs& outputs, const Destination& destination, const GpuAccess& gpu);

}  // namespace anybatch::engine
