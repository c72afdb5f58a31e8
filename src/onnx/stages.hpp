#pragma once

#include <span>
#include <string>
#include <vector>

#include "graph/graph.hpp"
#include "onnx/model.hpp"

// A model runs as device stages with a host step between each two:
//
//   Stage stage = lower(model, inputs);
//   outputs = run stage.graph, for a whole batch;
//   while (stage.rest) {
//     HostStep step = what a HostRun gives for one sample's inputs and outputs;
//     if (!step.rest) break;
//     stage = lower(step);  // Once for all the samples that have its pattern and counts.
//     outputs = run stage.graph on step.next_inputs;
//   }
//
// Lowering defers each node that needs the value of a tensor that is not constant (NonZero, an If on a run-time
// condition, a Reshape by a computed shape), and all that depends on it. A model with no such node is one stage.
// With `Counting::on_device`, the first stage keeps most such nodes, as extents/ tells, and gives its outputs at their
// bounds. A host step hands its loops back, to be run as nested plans: stages/body.hpp.
// Each result, that is each output of the model and each tap, comes from exactly one stage or host step.
// All of this may be called from many threads at once.
namespace anybatch {
class SizeTrace;
}

namespace anybatch::onnx {

/// What lowering is told about one input of the model.
struct StageInput {
  Type type;
  bool shared = false;
  /// For an input that `decides_shape`. Without it the nodes that need the value are deferred.
  std::optional<Tensor> value;
};

/// Where sizes that depend on the data are found. `where_cheaper` is on the device, unless dead rows could cost much.
enum class Counting : std::uint8_t { on_host, on_device, where_cheaper };

/// The nodes that are still to run, and where their operands come from.
struct Remainder;

struct Stage {
  /// The first stage has the model's inputs, in order, used or not. An output may be a constant or an input.
  Graph graph;
  /// The names of the graph's first outputs. Any outputs after those serve only the host step.
  std::vector<std::string> results;
  /// The results that come later. Their sizes may depend on the data, unless they are among `later_types`.
  std::vector<std::string> later_results;
  std::map<std::string, Type> later_types;
  /// Null if nothing is left to do.
  std::shared_ptr<const Remainder> rest;
  /// The first node that is left for later, or else would be if the host counted, and how many would then be.
  std::string first_deferred;
  std::size_t deferred_count = 0;
  /// For each input and then each output of the graph, whether the host step reads it. Others may stay on the device:
  /// they are only passed on, to a nested plan or to the stage that pools their regions.
  std::vector<bool> is_read_on_host;
  /// For each input and axis whose size was free until a node needed it as a number, that node.
  std::map<std::pair<std::size_t, std::size_t>, std::string> pinned_by;
  /// Whether a plan for each size would be one for each length of a loop, or for each of its trips.
  bool must_keep_sizes_free = false;

  /// Of a nested plan: how many of the first results the next trip reads, so that they stay on the device.
  std::size_t carried = 0;
  /// Why a body gets no nested plan, if it gets none. Nothing else is set then.
  std::string refusal;

  /// Whether the last output is a vector of counts. If its first element is 0, or an index is out of range, nothing
  /// that the sample gave is of use: it must go through the stages of `Counting::on_host`.
  bool gives_counts = false;
  /// An axis of an output, of which only as many positions hold anything as an element of the counts says.
  struct Cut {
    std::size_t output;
    int axis;
    int64_t count;
  };
  std::vector<Cut> cuts;
};

/// The first stage. `taps` names further tensors of the main graph to give as results. If it is the only stage, its
/// results are the model's outputs in order, then the taps that are not among those.
Stage lower(const Model& model, std::span<const StageInput> inputs, std::span<const std::string> taps = {},
            Counting counting = Counting::on_host);

struct HostStep {
  std::vector<std::pair<std::string, Tensor>> results;
  /// Null if the sample is finished. Otherwise heavy work is next, which is worth a device stage.
  std::shared_ptr<const Remainder> rest;
  std::vector<Tensor> next_inputs;
  /// Steps with equal patterns and equal counts lower to the same next stage. The counts are the sizes that are likely
  /// to differ between samples, such as how many boxes are left.
  std::string pattern;
  Shape counts;
};

/// The stage after a host step that has a `rest`. Its graph takes `next_inputs`, none of them shared. With a `trace`,
/// each count is a symbol of that.
Stage lower(const HostStep& step, SizeTrace* trace = nullptr);

}  // namespace anybatch::onnx
