#pragma once

#include <optional>
#include <string>
#include <vector>

#include "anybatch/engine.hpp"

namespace anybatch::engine {

/// How the first stage of a model is compiled.
struct Explanation {
  struct Pass {
    std::string name;
    std::string text;  ///< The graph or the plan that it leaves.
  };
  /// One way to run `kernels` kernels of the plan, from number `first` on.
  struct Variant {
    std::size_t first;
    std::size_t kernels;
    std::string name;
    double estimate;  ///< At the largest batch to tune for. Comparable among the variants of the same kernels.
    std::string source;
  };
  /// A faster way that a GPU has for a kernel of this kind, and why this one cannot take it.
  struct Declined {
    std::size_t kernel;
    std::string layer;
    std::string path;
    std::string reason;
  };

  std::vector<Pass> passes;
  std::string plan;
  std::vector<Variant> variants;
  std::vector<Declined> declined;
  bool has_later_stages = false;  ///< Their sizes depend on the data, so they have no plan yet.
};

/// For the engine's own device or, with its sources, for a GPU of this architecture, which need not be there.
Explanation explain(const Engine& engine, std::optional<int> architecture);

}  // namespace anybatch::engine
