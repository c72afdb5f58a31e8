#pragma once

#include <span>
#include <string>
#include <vector>

#include "anybatch/engine.hpp"
#include "data/dataset.hpp"

// From a user's files to the inputs of a run.
namespace anybatch::engine {

InputSlot slot_of(const TensorInfo& input);

/// The `preprocess` option; nothing if it was not given.
std::optional<Preprocess> preprocess_from(const std::string& text);

/// `sources` are each PATH or NAME=PATH. `preprocess` is that option's text, empty if it was not given.
Dataset open_dataset(const std::vector<std::string>& sources, const std::vector<TensorInfo>& inputs,
                     const std::string& preprocess, const Listener& listener);

/// Views of `samples`, which `dataset` gave: a list for each input, and one tensor for each that is shared.
Inputs inputs_of(const Dataset& dataset, std::span<const Sample> samples);

}  // namespace anybatch::engine
