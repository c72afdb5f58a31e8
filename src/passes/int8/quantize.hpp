#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "graph/graph.hpp"

namespace anybatch {

/// The values that a tensor is expected to take.
struct Range {
  /// The largest magnitude over 127, as TensorRT has it. A tensor that is never negative gets steps half as large.
  float scale = 0;
  bool negative = true;  ///< False if it is known not to be.
};

/// Past these, the values of an input are far outside its calibrated range.
struct Limits {
  float lowest = 0;
  float highest = 0;
};

/// What quantization needs to know of the data, by ONNX names.
struct Calibration {
  std::map<std::string, Range> ranges;                    ///< By tensor.
  std::map<std::string, std::vector<float>> input_means;  ///< By node: the mean of each channel that it reads.
  std::map<std::string, Limits> input_limits;             ///< By input, for those that feed an INT8 layer.
  std::string preprocess;                                 ///< That of the engine that was calibrated, if it had one.
};

using NamedValues = std::vector<std::pair<std::string, Value>>;

/// The values of a simplified graph whose ranges `quantize` may ask for. Several may have one name.
NamedValues values_to_range(const Graph& graph);
/// The channel means that `quantize` may ask for, as further values computed from the graph's.
NamedValues values_to_average(const Graph& graph);

/// A simplified graph with integer convolutions for the nodes that are `wanted` and have a range for their input.
/// What passes between them is 8-bit: symmetric, with one scale for a tensor and one for each channel of the weights.
Graph quantize(const Graph& graph, const Calibration& calibration,
               const std::function<bool(const std::string& origin)>& wanted);

}  // namespace anybatch
