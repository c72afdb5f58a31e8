#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "anybatch/batch.hpp"
#include "anybatch/operators.hpp"
#include "anybatch/tensor.hpp"

namespace anybatch {

enum class Precision : std::uint8_t { fp32, tf32, fp16, int8, bf16, fp8 };

/// How the range of an INT8 tensor is chosen. `automatic` tries the others and keeps the one with the least error.
enum class CalibMethod : std::uint8_t { automatic, entropy, minmax, percentile, mse };

/// Where a tensor has its samples.
struct BatchAxis {
  enum class Kind : std::uint8_t {
    declared,  ///< Along `axis` of the tensor as the model declares it.
    stacked,   ///< "new": the tensor as declared is one sample, and samples are stacked on a new axis 0.
    none,      ///< One tensor serves all samples.
  };

  Kind kind = Kind::declared;
  int axis = 0;

  bool operator==(const BatchAxis&) const = default;
};

/// As the options spell them: "fp16", "auto", "new", "1".
std::string to_string(Precision precision);
std::string to_string(CalibMethod method);
std::string to_string(BatchAxis batch_axis);

struct Options {
  /// "auto" (CUDA if usable, else the CPU), "cpu", "cuda" or "cuda:N".
  std::string device = "auto";
  Precision precision = Precision::fp32;
  /// Samples like those that the engine will meet, or the path of a TensorRT calibration cache.
  Samples calib;
  /// How images become tensors: a preset and/or key=value settings.
  std::string preprocess;
  /// Sets of input shapes to compile ahead, each by input name. The size on a batch axis is ignored.
  std::vector<std::map<std::string, Shape>> shapes;
  /// By tensor name; "" stands for all that are not named.
  std::map<std::string, BatchAxis> batch_axis;
  /// Batch sizes to tune for; never a limit.
  std::vector<std::int64_t> tune_batch = {1, 16, 128};
  /// In bytes; 0 for what the device has free. A larger batch runs in parts.
  std::int64_t max_memory = 0;
  /// 0 for all the CPUs that this process may use.
  int threads = 0;
  /// In seconds: how long a submitted request waits for others to share its launch. 0: only while the device is busy.
  double max_delay = 0;
  /// How many submitted requests may wait.
  std::int64_t max_queue = 16384;

  CalibMethod calib_method = CalibMethod::automatic;
  /// With `calib` samples, layers move to a higher precision until every output has this mean cosine with FP32's.
  double min_similarity = 0.995;
  /// Pins the layers whose node or output name matches a pattern, in which * stands for any text. The last match wins.
  std::vector<std::pair<std::string, Precision>> layer_precision;
  /// Where to write the calibration in TensorRT's format.
  std::filesystem::path save_calib_cache;

  /// The kernels in an engine file are code, so loading takes only its tuning choices. Set it to false for a file that
  /// you trust, and loading compiles nothing.
  bool ignore_cached_kernels = true;

  /// The tensors to give in place of the model's outputs: any in its graph. What only the others need is dropped.
  std::vector<std::string> outputs;
  OperatorDefinitions operators;
  /// A random operator's values follow from this, the node, the element and the sample's own inputs.
  std::uint64_t seed = 0;

  /// Sets an option from text as the command line takes it; '-' in `name` counts as '_'. Setting `calib`, `shapes`,
  /// `batch_axis`, `layer_precision`, `outputs` or `operators` again adds to it.
  void set(std::string_view name, std::string_view text);

  struct Description {
    std::string_view name;
    std::string_view syntax;  ///< Empty for a switch, which is set with "true" or "false".
    std::string_view help;
  };
  static std::span<const Description> descriptions();
};

}  // namespace anybatch
