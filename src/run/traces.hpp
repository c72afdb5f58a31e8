#pragma once

#include <atomic>
#include <list>
#include <mutex>

#include "base/sizes/trace.hpp"
#include "onnx/stages.hpp"
#include "run/planner.hpp"

namespace anybatch::engine {

/// The inputs of a first stage, with a symbol of `trace` for each size that the model leaves free. Sizes of 0 and 1
/// stay numbers, since broadcasting and empty tensors would pin them at once.
std::vector<onnx::StageInput> with_symbols(const onnx::Model& model, std::span<const onnx::StageInput> signature,
                                           SizeTrace& trace);

/// A stage, with what may become symbols taken apart from the rest.
struct Traceable {
  std::string pattern;
  Shape symbols;
  /// Adds the symbols to the trace, in their order. With no trace, it lowers the stage for these very sizes.
  std::function<onnx::Stage(SizeTrace*)> lower;
  /// For the user: which sizes a traced stage serves, and what pins the others.
  std::function<std::string(const onnx::Stage&)> describe = [](const onnx::Stage&) { return ""; };
};
/// Each refers to its arguments.
Traceable traceable(const onnx::Model& model, std::span<const onnx::StageInput> signature,
                    std::span<const std::string> taps, onnx::Counting counting);
Traceable traceable(const onnx::HostStep& step);

/// A stage, lowered and planned once for all the sizes that pass the guards of its trace.
struct TracedStage {
  SizeTrace trace;
  /// Null if each of those sizes needs a plan of its own. Then only `sizes` is set below.
  std::unique_ptr<Family> family;
  onnx::Stage stage;  ///< Without its graph.
  std::vector<Type> inputs;
  std::vector<Type> outputs;
  std::vector<std::pair<std::string, Type>> watched;
  int64_t weight_bytes = 0;
  std::string sizes;  ///< As its Traceable describes them.
  /// The most calls to pack at once. It grows for as long as they prove quick.
  mutable std::atomic<int64_t> stride = 64;
};

/// The traces of a model's stages that were used last. Thread-safe.
class TraceCache {
 public:
  /// The arguments must outlive it.
  TraceCache(Backend& backend, const Planner& planner) : backend_(backend), planner_(planner) {}

  struct Found {
    std::shared_ptr<const TracedStage> traced;
    SizeValues sizes;
  };
  /// Traces the stage if no kept trace admits these sizes.
  Found get(const Traceable& stage, const Listener& listener) const;
  bool has_family(const Traceable& stage) const;
  /// How many it has compiled.
  int64_t families() const { return families_; }

 private:
  std::optional<Found> find(const Traceable& stage) const;
  /// Fills in all of `traced` but its family. Nothing if each size needs a plan of its own.
  std::optional<Plan> plan_for(const Traceable& source, TracedStage& traced) const;

  Backend& backend_;
  const Planner& planner_;
  mutable std::mutex tracing_;  ///< So that threads with sizes of one family trace it once.
  mutable std::mutex mutex_;    ///< Guards the list, and is never held while tracing.
  /// By their patterns. The most recently used first.
  mutable std::list<std::pair<std::string, std::shared_ptr<const TracedStage>>> traces_;
  mutable std::atomic<int64_t> families_ = 0;
};

/// Tells signatures apart, and the forms of the first stage of one.
std::string key_of(std::span<const onnx::StageInput> signature, onnx::Counting counting = onnx::Counting::on_host);

}  // namespace anybatch::engine
