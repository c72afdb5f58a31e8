#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "anybatch/engine.hpp"

// What `anybatch bench` needs beyond the public API.
namespace anybatch::engine {

/// Made-up inputs for `batch` samples that all differ. Free sizes come from the engine's first `shapes`, else a guess.
std::map<std::string, Tensor> example_inputs(const Engine& engine, std::int64_t batch);

/// A batch size that is fit to time this model with. 0 if `example_inputs` knows no sizes that it takes.
std::int64_t timing_batch(const Engine& engine);

/// The seconds that each of `repeats` runs takes, with tensors staying on the device unless the model has host steps.
std::vector<double> time_runs(const Engine& engine, const Inputs& inputs, int repeats);

struct LayerTime {
  LayerInfo layer;
  double seconds = 0;
};
std::vector<LayerTime> time_layers(const Engine& engine, const Inputs& inputs);

}  // namespace anybatch::engine
