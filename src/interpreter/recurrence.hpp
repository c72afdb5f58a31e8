#pragma once

#include <vector>

#include "graph/ops.hpp"

namespace anybatch {

/// One direction of one of a tensor's n sequences. Each pointer is to its first row, and the next lies `period` rows
/// on.
struct Sequence {
  const float* inputs;
  const float* first_states;
  float* results;
  int64_t length;
};

/// An op::Recurrence at its sizes.
struct RecurrentLayer {
  /// Units are padded to a multiple of this, which every vector divides.
  static constexpr int64_t unit_block = 16;
  /// How many sequences share one pass over the weights.
  static constexpr int64_t sequences_at_once = 12;

  RecurrentLayer(const op::Recurrence& op, const Sizes& inputs);

  /// The floats of the weights as [directions, blocks of units, hidden + 1, gates, unit_block].
  int64_t packed_size() const { return directions * padded_units() * (hidden + 1) * op.gates(); }
  void pack(const float* weights, float* packed) const;
  /// Appends those of one sample's operands.
  void add_sequences(std::span<const std::byte* const> operands, std::byte* result, int64_t direction,
                     std::vector<Sequence>& sequences) const;
  /// Each sum adds its terms in order, so a sequence's results do not depend on the others.
  void run(const float* packed, int64_t direction, std::span<const Sequence> sequences) const;

  int64_t padded_units() const { return (hidden + unit_block - 1) / unit_block * unit_block; }
  int64_t period() const { return n * directions; }

  op::Recurrence op;
  int64_t steps;
  int64_t n;
  int64_t directions;
  int64_t hidden;
};

}  // namespace anybatch
