#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "anybatch/options.hpp"
#include "anybatch/tensor.hpp"

namespace anybatch {

/// An input or output of the model, and how the engine reads it.
struct TensorInfo {
  std::string name;
  DType dtype = DType::f32;
  /// As the model has it, with -1 for a size that is free. Empty too if not even the rank is known.
  Shape shape;
  /// The model's name for each size, or "".
  std::vector<std::string> dim_names;
  BatchAxis batch_axis;
  /// An output whose size can differ between samples: it is padded with zeros and comes with `<name>.shape`.
  bool ragged = false;
};

/// One step of a run: a kernel on the device, or work on the host.
struct LayerInfo {
  /// The ONNX nodes that it computes, its main one first.
  std::vector<std::string> nodes;
  std::string operation;  ///< Such as "conv 3x3 64>128".
  std::string precision;
  std::string kernel;  ///< Such as "wgmma 128x128", or "host".
  std::int64_t multiply_adds = 0;
};

/// How a tensor compares with the same tensor in FP32.
struct Similarity {
  std::string tensor;
  double mean = 1;    ///< Of the samples' cosines.
  double lowest = 1;  ///< The cosine of the worst sample.
  /// What judged it beside that: "winners", "iou" or "centred_cosine". "cosine" in an engine file of format 1.
  std::string measure;
  double value = 1;     ///< Of the measure; 1 at best.
  double required = 0;  ///< The value that `min_similarity` asks for.
};

/// What a build with `calib` did and measured.
struct CalibrationInfo {
  std::int64_t samples = 0;  ///< 0 if the ranges came from a cache.
  std::string method;        ///< Empty unless the precision is INT8.
  double min_similarity = 0;
  std::vector<Similarity> similarity;
  /// The nodes that the accuracy guard moved to a higher precision.
  std::vector<std::string> raised_layers;
};

/// Layers and memory are those of the first input sizes that were compiled; there are none before that.
struct Report {
  std::string device;
  Precision precision = Precision::fp32;
  std::string preprocess;
  std::vector<TensorInfo> inputs;
  std::vector<TensorInfo> outputs;
  /// How samples are run, such as "each sample runs alone" or "samples run in groups of 4".
  std::string batching;
  std::vector<LayerInfo> layers;
  std::int64_t weight_bytes = 0;
  std::int64_t bytes_per_sample = 0;
  std::optional<CalibrationInfo> calibration;
  /// Which free sizes share a plan, and the node that gives any other a plan for each value. Empty on a GPU.
  std::string sizes;
  /// How many plans the engine has compiled so far.
  std::int64_t plans_compiled = 0;
};

/// An object with the members' names as its keys.
std::string to_json(const Report& report);

}  // namespace anybatch
