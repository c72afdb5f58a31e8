#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "anybatch/report.hpp"
#include "onnx/stages.hpp"

namespace anybatch::engine {

/// How samples become calls of the model. It is settled when an engine is built, and kept in its file.
enum class Batching : std::uint8_t {
  alone,        ///< A call for each sample.
  one_only,     ///< Likewise, but the model makes no rows of several samples, so more than one is refused.
  groups,       ///< A call for each k samples.
  copies,       ///< A call for each sample, which fills all k rows.
  whole,        ///< A call for each sample, which is the whole of each declared tensor.
  single_call,  ///< No input has a batch axis.
};

struct InputRule : TensorInfo {
  bool rank_known = true;
  bool decides_shape = false;

  bool shared() const { return batch_axis.kind == BatchAxis::Kind::none; }
  bool stacked() const { return batch_axis.kind == BatchAxis::Kind::stacked; }
  /// A value that differs between samples is left to a host step instead: it would cost a plan for each sample.
  bool joins_plan_key() const { return decides_shape && shared(); }
  /// Whether samples may have other sizes than one that the model fixes.
  bool has_free_size() const;
};

struct OutputRule : TensorInfo {
  /// Its size follows the inputs' free sizes, so it can differ between the samples of a list.
  bool follows_sizes = false;
  /// No input sizes were known when the engine was built, so it is joined only if its size then allows.
  bool tentative = false;
};

/// A shape for each input of the model, as one call takes it.
using CallShapes = std::vector<Shape>;

/// How a model's tensors are read as batches.
struct BatchRule {
  Batching batching = Batching::alone;
  int64_t model_batch = 1;  ///< k
  bool symbolic = false;    ///< The model leaves its batch free.
  std::vector<InputRule> inputs;
  std::vector<OutputRule> outputs;
  /// Sizes that the model takes, if any are known.
  std::optional<CallShapes> example;

  int64_t samples_per_call() const { return batching == Batching::groups ? model_batch : 1; }
  bool sizes_vary() const;
  /// Whether each tensor that is not shared has a row for each of k samples.
  bool can_share_calls() const;
  /// Of the input that a user's `name` stands for.
  std::size_t input_index(const std::string& name) const;
  /// One entry of the `shapes` option.
  CallShapes call_shapes(const std::map<std::string, Shape>& given) const;
  /// For calls whose values are not known yet.
  std::vector<onnx::StageInput> signature(const CallShapes& shapes) const;
  /// What lowering is told about input `i`, given one call's tensor.
  onnx::StageInput stage_input(std::size_t i, const Shape& shape, const TensorView* value = nullptr) const;
};

/// The rule as the model's declarations, its inferred shapes and the verdict of a probe give it. Without a verdict,
/// it is one that is right whether or not the model's rows mix.
BatchRule read_batch_rule(const onnx::Model& model, const Options& options, std::optional<Batching> probed = {});

/// Such as "[batch, 3, height, width]": what a caller gives for an input.
std::string expected_shape(const InputRule& input);
std::string describe_batching(const BatchRule& rule);

}  // namespace anybatch::engine
