#pragma once

#include <optional>
#include <vector>

#include "anybatch/engine.hpp"
#include "data/dataset.hpp"

// A long list of image files goes through in parts, so that only the tensors of one part are in memory.
namespace anybatch::engine {

/// How many images to turn into tensors for `input` at a time.
std::int64_t images_at_a_time(const TensorInfo& input, const Preprocess& preprocess);

/// Views of `inputs`, one part after another. None if they have no long list of deferred images, or cannot be cut.
std::vector<Inputs> parts_of(const Inputs& inputs, const std::vector<TensorInfo>& infos,
                             const std::optional<Preprocess>& preprocess);

/// Wraps `next_batch` so that a batch with a long list of deferred images comes as several smaller ones.
NextBatch in_parts(NextBatch next_batch, std::vector<TensorInfo> infos, std::optional<Preprocess> preprocess);

/// Runs the parts in turn, and joins their outputs as one run of the whole list would.
Outputs run_parts(const Engine& engine, const std::vector<Inputs>& parts, const Listener& listener);

}  // namespace anybatch::engine
