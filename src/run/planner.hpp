#pragma once

#include <functional>

#include "graph/graph.hpp"
#include "plan/backend.hpp"

namespace anybatch::engine {

/// A plan that has the outputs of its stage and then, for whoever measures the model, one for each of `watched`.
struct StagePlan {
  Plan plan;
  std::vector<std::pair<std::string, Type>> watched;
};
using Planner = std::function<StagePlan(const Graph& lowered, const Target& target)>;

}  // namespace anybatch::engine
