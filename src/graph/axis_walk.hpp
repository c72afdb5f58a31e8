#pragma once

#include <set>
#include <span>
#include <string>
#include <vector>

#include "graph/row_axis.hpp"

// Follows one axis of a graph's inputs to its outputs, to see whether the rows along it are computed apart.
namespace anybatch {

/// What a value makes of the rows. A result is never earlier in this list than its operands.
enum class Rows : std::uint8_t {
  common,  ///< It reads none of them.
  apart,   ///< Each of its elements reads one row, and all rows are treated alike.
  placed,  ///< Each reads one row, but what it gives depends on the row's position.
  lost,    ///< The walk cannot tell.
  mixed,   ///< An element reads several rows.
};

struct Trace {
  Rows rows = Rows::common;
  RowAxis axis;  ///< Of rows that are apart.
  /// A hash of all that is done to one row, constants included. Lowering folds the number of rows into constants, so
  /// only the fingerprints at two such numbers show whether it matters.
  std::uint64_t fingerprint = 0;
};

struct WalkStart {
  std::optional<int> axis;  ///< None for an input that all rows share.
  bool on_trial = false;    ///< The walk is to tell whether this axis meets that of the inputs that are not on trial.
};

struct Walk {
  std::vector<Trace> outputs;
  bool axes_meet = false;
  bool shares_scale = false;  ///< One of the `quantizers` takes its scale from all rows.
};

/// Each input has `count` rows. What the nodes named in `quantizers` reduce over all rows counts as common.
Walk follow_axis(const Graph& graph, std::span<const WalkStart> inputs, int64_t count,
                 const std::set<std::string>& quantizers);

}  // namespace anybatch
