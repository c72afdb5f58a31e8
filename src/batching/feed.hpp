#pragma once

#include <span>
#include <string>
#include <vector>

#include "anybatch/engine.hpp"
#include "data/dataset.hpp"

// Adapters for single samples: from a user's files to the inputs of a run, and from its outputs back to samples.
namespace anybatch::engine {

InputSlot slot_of(const TensorInfo& input);

/// The `preprocess` option; nothing if it was not given.
std::optional<Preprocess> preprocess_from(const std::string& text);

/// `sources` are each PATH or NAME=PATH. `preprocess` is that option's text, empty if it was not given.
Dataset open_dataset(const std::vector<std::string>& sources, const std::vector<TensorInfo>& inputs,
                     const std::string& preprocess, const Listener& listener, const Resampler& resampler = resample);

/// Views of `samples`, which `dataset` gave: a list for each input, and one tensor for each that is shared.
Inputs inputs_of(const Dataset& dataset, std::span<const Sample> samples);

/// Where the tensor `name` among a run's outputs has its samples.
int batch_axis_of(const Engine& engine, const std::string& name);
/// What sample `i` gave for each of the model's outputs, without the batch axis and without padding.
std::vector<Outputs::Entry> row_of(const Engine& engine, const Outputs& outputs, std::int64_t i);

}  // namespace anybatch::engine
