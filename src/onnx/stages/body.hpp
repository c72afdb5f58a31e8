#pragma once

#include <set>

#include "onnx/ops/control.hpp"
#include "onnx/stages.hpp"

// A loop that is not unrolled runs as a *nested plan*: its body is a stage of its own, through which the samples that
// are still in the loop go together, once for each trip. An If is a loop of one trip.
namespace anybatch::onnx {

/// Whether the node is a Loop, a Scan, or an If that holds one or has products.
bool can_nest(const Node& node);

/// A node's body, and how its stage meets the node's operands.
struct Body {
  struct Input {
    Slot slot;
    std::optional<ScanPath> path;  ///< If the body sees one position of it on each trip.
  };
  struct Output {
    enum class Kind : std::uint8_t {
      last,      ///< The tensor that the last trip gave.
      stacked,   ///< A tensor from each trip.
      appended,  ///< The elements that the trips added to the sequence in `start`.
    };

    Slot slot;
    Kind kind;
    std::size_t position;  ///< Among the outputs of the node.
    Slot start = no_slot;
  };

  std::shared_ptr<const LinkedModel> linked;
  const Node* node = nullptr;
  const Block* block = nullptr;
  std::string pattern;  ///< Bodies with one pattern are the same.
  /// The stage takes these and then the trip's number.
  std::vector<Input> inputs;
  /// Its results are these and then any condition, each named by its number.
  std::vector<Output> outputs;
  Slot condition = no_slot;
  /// This many of the first outputs are the next trip's first inputs.
  std::size_t carried = 0;
  std::vector<std::pair<Slot, Operand>> constants;
  /// The inputs of the node that the trips only hand on, and the outputs that they become.
  std::vector<std::pair<Slot, Slot>> unchanged;
};

/// A body at the sizes of one trip.
struct Trip {
  /// An input and one of its axes, or one of its elements if it has a value.
  using Place = std::pair<std::size_t, std::size_t>;

  std::shared_ptr<const Body> body;
  std::vector<StageInput> inputs;
  std::set<Place> free;  ///< The sizes that are likely to differ between samples or trips.
};

/// Trips with equal patterns and equal counts lower to the same stage.
std::pair<std::string, Shape> pattern_and_counts(const Trip& trip);
/// With a `trace`, each count is a symbol of that. The stage may be a refusal.
Stage lower(const Trip& trip, Counting counting, SizeTrace* trace);

/// What one sample brings to a loop, and what it takes away.
struct NestedCall {
  const Node* node = nullptr;
  /// Why only the host can run it. If there is a reason, nothing below is set.
  std::string refusal;
  Trip first;
  std::vector<Tensor> inputs;  ///< They may be on a GPU.
  int64_t most_trips = 0;

  int64_t trips = 0;  ///< While it is 0, the node is left to the host.
  std::vector<std::vector<Tensor>> outputs;
};

/// `frame` has the node's operands, in the host step that does `todo`. The sizes of the slots `cut` depend on the data.
NestedCall nested_call(const Node& node, Frame& frame, const Remainder& todo, std::span<const Slot> cut);
/// Gives the node's outputs what its trips came to.
void assign_outputs(const NestedCall& call, Frame& frame);

/// The nodes that a stage leaves for later, in their order.
std::vector<std::string> deferred_nodes(const Stage& stage);
/// Whether the first thing that its host step does is a loop.
bool leads_to_loop(const Stage& stage);

}  // namespace anybatch::onnx
