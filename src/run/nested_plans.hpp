#pragma once

#include <unordered_map>

#include "onnx/stages/body.hpp"
#include "run/calls.hpp"
#include "run/stage_cache.hpp"

namespace anybatch::engine {

/// A call whose host step has come to a loop.
struct Looper {
  int64_t call;
  onnx::NestedCall* nested;
  const CompiledStage* after;  ///< The stage that the host step followed.
};

/// What one trip gave.
struct TripResults {
  Results results;
  std::vector<int64_t> strays;  ///< The calls that broke an assumption of the plan, and have no results.
};

/// What the loops of one run share.
struct LoopSetting {
  const StageCache& stages;
  const Listener& listener;
  GpuAccess gpu;
  /// Takes each group through the stage of its source, and any host step after that.
  std::function<TripResults(std::span<const Group>, std::span<const StageCache::Source>)> run_trip;
  /// By call, how many times its loops have repeated.
  std::unordered_map<int64_t, int64_t>& repeats;
  /// A rehearsal stops early.
  int64_t most_trips;
};

/// Fills in the trips of each, unless only the host can run them.
void run_nested_plans(std::span<const Looper> loopers, const LoopSetting& setting);

}  // namespace anybatch::engine
