#pragma once

#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <vector>

#include "anybatch/report.hpp"
#include "engine/calls.hpp"
#include "plan/backend.hpp"

namespace anybatch::engine {

/// A plan that has the outputs of its stage and then, for whoever measures the model, one for each of `watched`.
struct StagePlan {
  Plan plan;
  std::vector<std::pair<std::string, Type>> watched;
};
using Planner = std::function<StagePlan(const Graph& lowered, const Target& target)>;

/// Is shown each watched value in the order of the plan, with a row for each of some calls.
using Watcher = std::function<void(const std::string& name, const Tensor& values)>;

/// A stage of the model, compiled for one set of input types.
struct CompiledStage {
  onnx::Stage stage;  ///< Keeps its graph, and with it a copy of some weights, only if a host step follows.
  std::vector<Type> outputs;
  std::vector<std::pair<std::string, Type>> watched;
  std::unique_ptr<Executable> executable;
  std::vector<Check> checks;
  std::vector<LayerInfo> layers;
  int64_t weight_bytes = 0;
  int64_t bytes_per_call = 0;

  /// Memory for all that the plan writes in `count` calls.
  std::vector<Tensor> allocate(int64_t count) const;
};

Bindings bind(int64_t count, std::span<const Tensor> inputs, std::span<Tensor> outputs);

/// What the checks of a run's plans have found.
struct Failures {
  std::set<std::string> overflowed;  ///< The layers for whose sake a call was run again.
  bool has_outlier = false;
};

/// Runs calls through the stages of a model, compiling each when its input types are first met. Thread-safe.
class Runner {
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
  explicit Runner(Setup setup) : setup_(std::move(setup)) {}

  Results run(std::span<const Group> groups, const Listener& listener, const Watcher& watcher = {},
              Failures* failures = nullptr) const;
  /// The checks that calls which were only queued have failed since the last time of asking.
  std::vector<Check> take_late_failures() const;

  std::shared_ptr<const CompiledStage> first_stage(std::span<const onnx::StageInput> signature,
                                                   const Listener& listener) const;
  /// The oldest first stage that is still kept, then the oldest stage that has followed it, and so on.
  std::vector<std::shared_ptr<const CompiledStage>> oldest_stages() const;

 private:
  class Run;
  struct Entry;
  using Lower = std::function<onnx::Stage()>;

  /// Says which stage is meant, and how to make it if it is not kept.
  struct Source {
    int64_t parent;
    std::string key;
    Lower lower;
    bool is_wider = false;
  };

  /// It refers to `signature`.
  Source first_source(std::span<const onnx::StageInput> signature) const;
  std::shared_ptr<const Entry> compiled(const Source& source, const Listener& listener) const;

  Setup setup_;
  mutable std::mutex mutex_;
  mutable std::list<std::shared_ptr<Entry>> entries_;  ///< The most recently used first.
  mutable int64_t entries_made_ = 0;
};

}  // namespace anybatch::engine
