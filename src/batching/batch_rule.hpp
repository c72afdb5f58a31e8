#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "anybatch/report.hpp"
#include "onnx/stages.hpp"

namespace anybatch::engine {

/// How samples become calls of the model.
enum class Batching : std::uint8_t {
  alone,        ///< A call for each sample.
  one_only,     ///< Likewise, but the model mixes rows that may not be samples, so more than one is refused.
  groups,       ///< A call for each k samples.
  copies,       ///< A call for each sample, which fills all k rows.
  whole,        ///< A call for each sample, which is the whole of each declared tensor.
  single_call,  ///< No input has a batch axis.
};

/// How a model batches, as judge/ has found. An engine file stores it.
struct Verdict {
  Batching batching = Batching::alone;
  std::vector<BatchAxis> inputs;
  /// The batch axis of each output that the rows were seen to reach.
  std::map<std::string, int> outputs;
  /// No input sizes were found that the model accepts, so it is judged at its first run instead.
  bool pending = false;
};

struct InputRule : TensorInfo {
  bool rank_known = true;
  bool decides_shape = false;
  bool chosen = false;  ///< The `batch_axis` option sets its axis.
  /// Its batch is fixed at 1 while another input carries the batch, so one row may be broadcast to all samples.
  bool broadcasts = false;

  bool shared() const { return batch_axis.kind == BatchAxis::Kind::none; }
  bool stacked() const { return batch_axis.kind == BatchAxis::Kind::stacked; }
  /// As declared, or -1 where it is free. For an input that is neither shared nor stacked.
  int64_t rows() const { return rank_known ? shape[batch_axis.axis] : -1; }
  bool has_rows() const { return batch_axis.kind == BatchAxis::Kind::declared; }
  /// Whether the model itself calls the batch axis its batch.
  bool names_batch() const;
  /// Whether a plan is compiled for each value of this input. That needs a shared input: with a value for each sample,
  /// a host step reads it instead.
  bool joins_plan_key() const { return decides_shape && shared(); }
  /// Whether samples may have other sizes than one that the model fixes.
  bool has_free_size() const;
};

struct OutputRule : TensorInfo {
  /// Its size follows the inputs' free sizes, so it can differ between the samples of a list.
  bool follows_sizes = false;
  /// Its shape was unknown at build time, so a run joins it if the axis has the batch's size, and else stacks it.
  bool tentative = false;
};

/// A shape for each input of the model, as one call takes it.
using CallShapes = std::vector<Shape>;
using Signature = std::vector<onnx::StageInput>;

/// How a model's tensors are read as batches.
struct BatchRule {
  Batching batching = Batching::alone;
  int64_t model_batch = 1;  ///< The batch size k that the model fixes, or 1 if it leaves it free.
  bool symbolic = false;    ///< The model leaves its batch free.
  bool pending = false;     ///< As in a Verdict.
  std::vector<InputRule> inputs;
  std::vector<OutputRule> outputs;
  /// Sizes that the model takes, if any are known.
  std::optional<CallShapes> example;

  int64_t samples_per_call() const { return batching == Batching::groups ? model_batch : 1; }
  bool sizes_vary() const;
  /// Whether `batch_axis` says what the samples are.
  bool is_chosen() const;
  /// Whether neither the model nor `batch_axis` says that the rows of a free axis are samples.
  bool is_guessed() const;
  /// Whether the batch axis is a guess and shared inputs decide shapes, so that rows may mix for some values only.
  bool depends_on_values() const;
  /// Whether each tensor that is not shared has a row for each of k samples.
  bool can_share_calls() const;
  /// The position of the input that a user calls `name`. Throws if there is none.
  std::size_t input_index(const std::string& name) const;
  /// Checks one entry of the `shapes` option, and puts it in the model's order with the model's batch size.
  CallShapes call_shapes(const std::map<std::string, Shape>& given) const;
  /// The signature of calls with these shapes, with no input's value known.
  Signature signature(const CallShapes& shapes) const;
  /// What lowering is told about input `i`, given one call's tensor.
  onnx::StageInput stage_input(std::size_t i, const Shape& shape, const TensorView* value = nullptr) const;
};

/// Each input with the axis that `batch_axis` or the name of a size gives it, else axis 0.
std::vector<InputRule> declared_inputs(const onnx::Model& model, const Options& options);
/// The rule for inputs whose axes are known, with no outputs yet. It gives each sample its own call, which is correct
/// even if the model mixes rows.
BatchRule rule_for(std::vector<InputRule> inputs);
BatchRule read_batch_rule(const onnx::Model& model, const Options& options, const Verdict& verdict);

/// Such as "[batch, 3, height, width]": what a caller gives for an input.
std::string expected_shape(const InputRule& input);
std::string describe_batching(const BatchRule& rule);

}  // namespace anybatch::engine
