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
  /// How far it reaches below zero, as a part of that magnitude. A shallow tensor, as after a SiLU, gets a zero point.
  float depth = 1;
  /// The correlation of neighbouring pixels, from 0 to 1. The errors of a filter's taps cancel as far as those are
  /// alike.
  float smoothness = 0;
};

/// Past these, the values of an input are far outside its calibrated range.
struct Limits {
  float lowest = 0;
  float highest = 0;
};

/// By tensor: the share of its range that each channel gets, at most 1. Each weight is multiplied by the share of the
/// channel that it reads, so a channel with small values keeps its bits and the products stay the same.
using ChannelShares = std::map<std::string, std::vector<float>>;
/// For those that come from a file.
void check_shares(const ChannelShares& shares);

/// What quantization needs to know of the data, by ONNX names.
struct Calibration {
  std::map<std::string, Range> ranges;                    ///< By tensor.
  std::map<std::string, std::vector<float>> input_means;  ///< By node: the mean of each channel that it reads.
  std::map<std::string, Limits> input_limits;             ///< By input, for those that feed an 8-bit layer.
  std::string preprocess;                                 ///< That of the engine that was calibrated, if it had one.
  ChannelShares shares;
};

/// A constant with a value for each channel.
Value channel_constant(const std::vector<float>& values);

using NamedValues = std::vector<std::pair<std::string, Value>>;

/// The values of a simplified graph whose ranges `quantize` may ask for. Several may have one name.
NamedValues values_to_range(const Graph& graph);
/// The channel means that `quantize` may ask for, as further values computed from the graph's.
NamedValues values_to_average(const Graph& graph);

/// A simplified graph with integer convolutions for the nodes that are `wanted` and have a range for their input.
/// What passes between them is 8-bit, with a scale for a tensor, times its channels' shares, and one for each filter.
Graph quantize(const Graph& graph, const Calibration& calibration,
               const std::function<bool(const std::string& origin)>& wanted);

/// A simplified graph in which the ungrouped convolutions that are `wanted` have operands that are scaled and rounded
/// to E4M3. They stay floats: f16 holds each such number exactly, so an f16 product gives FP8's results. An image with
/// no range is scaled by its own largest magnitude.
Graph round_to_fp8(const Graph& graph, const Calibration& calibration,
                   const std::function<bool(const std::string& origin)>& wanted);

}  // namespace anybatch
