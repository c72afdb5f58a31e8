#pragma once

#include <atomic>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "anybatch/report.hpp"
#include "run/traces.hpp"

namespace anybatch::onnx {
struct Trip;
}

namespace anybatch::engine {

/// What reports say of a plan.
struct PlanSummary {
  std::vector<LayerInfo> layers;
  int64_t weight_bytes = 0;
  int64_t bytes_per_call = 0;
};

struct CompiledStage;

/// For reports: what became of the loops in a host step. Thread-safe.
class Nestings {
 public:
  struct Nesting {
    std::shared_ptr<const CompiledStage> body;  ///< Of its first trip. Null if the host runs it.
    std::string refusal;
  };

  /// The first note on a node stands, until there is a refusal.
  void note(const std::string& node, const Nesting& nesting);
  std::map<std::string, Nesting> by_node() const;

 private:
  mutable std::mutex mutex_;
  std::map<std::string, Nesting> by_node_;
};

/// A stage of the model, compiled for one set of input types.
struct CompiledStage {
  int64_t id = 0;     ///< Greater for a younger one.
  onnx::Stage stage;  ///< Without its graph.
  std::vector<Type> outputs;
  std::vector<std::pair<std::string, Type>> watched;
  std::unique_ptr<Executable> executable;  ///< Null if the stage has a refusal.
  std::shared_ptr<const std::vector<Check>> checks;
  /// Made on demand, since at a new size it would take longer than all the rest.
  std::function<PlanSummary()> summary;
  /// For a stage with free sizes. If it has a family, the executable is one of that.
  std::shared_ptr<const TracedStage> traced;
  /// The most calls to execute at once. It grows for as long as they prove quick.
  mutable std::atomic<int64_t> stride = 32;
  mutable Nestings nestings;

  const Family* family() const { return traced ? traced->family.get() : nullptr; }
  /// The outputs, then the watched values.
  std::vector<Type> written() const;
  /// Memory for those in `count` calls.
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
    /// Whoever watches values needs the host's, in which there are no dead rows.
    onnx::Counting counting = onnx::Counting::on_host;
  };

  /// Stages push out only those of their own kind, so that neither counts nor trips cost a model its backbone.
  enum class Kind : std::uint8_t { first, later, body, growing_body };

  /// Tells a stage from all others.
  struct Key {
    Kind kind = Kind::first;
    std::string inputs;
    bool is_wider = false;

    bool operator==(const Key&) const = default;
  };

  /// Which stage is meant, and how to lower it if it is not kept.
  struct Source {
    Key key;
    std::function<onnx::Stage()> lower;
    std::function<Traceable()> traceable;  ///< Null if its sizes are fixed.
    std::optional<int64_t> parent;         ///< Of a later stage, the id of the one before it.
  };

  explicit StageCache(Setup setup);

  bool can_widen() const { return static_cast<bool>(setup_.wider_planner); }
  /// It refers to `signature`.
  Source first_source(std::span<const onnx::StageInput> signature, std::optional<onnx::Counting> counting = {}) const;
  /// The stage that follows a host step of `parent`. It refers to `step`.
  static Source next_source(const CompiledStage& parent, const onnx::HostStep& step);
  /// A nested plan. It `grows` if its sizes have changed since the first trip.
  Source body_source(const onnx::Trip& trip, bool grows) const;
  std::shared_ptr<const CompiledStage> get(const Source& source, const Listener& listener) const;
  std::shared_ptr<const CompiledStage> first(std::span<const onnx::StageInput> signature,
                                             const Listener& listener) const {
    return get(first_source(signature), listener);
  }
  /// Whether `first` would return without compiling.
  bool has_first(std::span<const onnx::StageInput> signature) const;

  /// The oldest first stage that is still kept, then the oldest stage that has followed it, and so on.
  std::vector<std::shared_ptr<const CompiledStage>> oldest() const;
  int64_t plans_compiled() const { return plans_compiled_ + traces_.families() + wider_traces_.families(); }
  /// What was found in calls that were only queued, since the last time of asking.
  std::vector<LateFailure> take_late_failures() const;

 private:
  struct Entry;

  /// Adds an entry that is yet to be compiled if there is none, and drops the least recently used.
  std::shared_ptr<Entry> entry_for(const Source& source) const;
  void compile(const Source& source, CompiledStage& compiled, const Listener& listener) const;

  Setup setup_;
  TraceCache traces_;
  TraceCache wider_traces_;
  mutable std::mutex mutex_;                           ///< Guards the list, and is never held while compiling.
  mutable std::list<std::shared_ptr<Entry>> entries_;  ///< The most recently used first.
  mutable int64_t entries_made_ = 0;
  mutable std::atomic<int64_t> plans_compiled_ = 0;  ///< Each for one size.
};

}  // namespace anybatch::engine
