#pragma once

#include <atomic>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "anybatch/report.hpp"
#include "onnx/stages.hpp"
#include "plan/backend.hpp"

namespace anybatch::engine {

/// A plan that has the outputs of its stage and then, for whoever measures the model, one for each of `watched`.
struct StagePlan {
  Plan plan;
  std::vector<std::pair<std::string, Type>> watched;
};
using Planner = std::function<StagePlan(const Graph& lowered, const Target& target)>;

/// A stage of the model, compiled for one set of input types.
struct CompiledStage {
  int64_t id = 0;     ///< Greater for a younger one.
  onnx::Stage stage;  ///< Keeps its graph, and with it a copy of some weights, only if a host step follows.
  std::vector<Type> outputs;
  std::vector<std::pair<std::string, Type>> watched;
  std::unique_ptr<Executable> executable;
  std::vector<Check> checks;
  std::vector<LayerInfo> layers;
  int64_t weight_bytes = 0;
  int64_t bytes_per_call = 0;
  /// The most calls to execute at once. It grows for as long as they prove quick.
  mutable std::atomic<int64_t> stride = 32;

  /// Memory for all that the plan writes in `count` calls.
  std::vector<Tensor> allocate(int64_t count) const;
};

/// The stages of a model that were used last, each compiled when it is first asked for. Thread-safe.
class StageCache {
 public:
  struct Setup {
    onnx::Model model;
    std::shared_ptr<Backend> backend;
    Planner planner;
    bool sizes_vary = false;
    /// Tensors of the model to give as results beside its outputs.
    std::vector<std::string> taps;
    /// Plans a stage for the calls that overflow f16 in it. Without it, they give what they give.
    Planner wider_planner;
  };

  /// Tells a stage from all others.
  struct Key {
    std::optional<int64_t> parent;  ///< The id of the stage before it.
    std::string inputs;
    bool is_wider = false;

    bool operator==(const Key&) const = default;
  };

  /// Which stage is meant, and how to lower it if it is not kept.
  struct Source {
    Key key;
    std::function<onnx::Stage()> lower;
  };

  explicit StageCache(Setup setup) : setup_(std::move(setup)) {}

  bool can_widen() const { return static_cast<bool>(setup_.wider_planner); }
  /// It refers to `signature`.
  Source first_source(std::span<const onnx::StageInput> signature) const;
  std::shared_ptr<const CompiledStage> get(const Source& source, const Listener& listener) const;
  std::shared_ptr<const CompiledStage> first(std::span<const onnx::StageInput> signature,
                                             const Listener& listener) const {
    return get(first_source(signature), listener);
  }
  /// Whether `first` would return without compiling.
  bool has_first(std::span<const onnx::StageInput> signature) const;

  /// The oldest first stage that is still kept, then the oldest stage that has followed it, and so on.
  std::vector<std::shared_ptr<const CompiledStage>> oldest() const;
  /// The checks that calls which were only queued have failed since the last time of asking.
  std::vector<Check> take_late_failures() const;

 private:
  struct Entry;

  /// Adds an entry that is yet to be compiled if there is none, and drops the least recently used.
  std::shared_ptr<Entry> entry_for(const Key& key) const;
  void compile(const Source& source, CompiledStage& compiled, const Listener& listener) const;

  Setup setup_;
  mutable std::mutex mutex_;                           ///< Guards the list, and is never held while compiling.
  mutable std::list<std::shared_ptr<Entry>> entries_;  ///< The most recently used first.
  mutable int64_t entries_made_ = 0;
};

}  // namespace anybatch::engine
