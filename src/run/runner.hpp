#pragma once

#include <functional>
#include <set>
#include <string>
#include <vector>

#include "run/calls.hpp"
#include "run/stage_cache.hpp"

namespace anybatch::engine {

/// Is shown each watched value in the order of the plan, with a row for each of some calls.
using Watcher = std::function<void(const std::string& name, const Tensor& values)>;

Bindings bind(int64_t count, std::span<const Tensor> inputs, std::span<Tensor> outputs);

/// What the checks of a run's plans have found.
struct Failures {
  std::set<std::string> overflowed;  ///< The layers for whose sake a call was run again.
  bool has_outlier = false;
};

/// Runs calls through the stages of a model, compiling each when its input types are first met. Thread-safe.
class Runner {
 public:
  using Setup = StageCache::Setup;
  explicit Runner(Setup setup) : stages_(std::move(setup)) {}

  Results run(std::span<const Group> groups, const Listener& listener, const Watcher& watcher = {},
              Failures* failures = nullptr) const;

  /// If the first stage leads to a loop, takes a call of zeros through a few trips of that, which compiles its body.
  /// False if it does not.
  bool rehearse(std::span<const onnx::StageInput> signature, const GpuAccess& gpu, const Listener& listener) const;

  const StageCache& stages() const { return stages_; }

 private:
  StageCache stages_;
};

}  // namespace anybatch::engine
