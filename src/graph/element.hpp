#pragma once

#include <functional>
#include <optional>
#include <span>

#include "graph/loop_nest.hpp"

namespace anybatch {

/// A step whose value is added to a position at run time, as in a gather.
struct Displacement {
  int step;
  Size unit;   ///< The value is a multiple of this.
  Size block;  ///< The position stays within one aligned block of this many elements.

  bool operator==(const Displacement& other) const {
    return step == other.step && identical(unit, other.unit) && identical(block, other.block);
  }
};

/// Which element of a value each iteration of a nest refers to.
struct Index {
  Affine position;
  /// The same as coordinates, where known. They survive padding, which a position alone does not.
  std::optional<std::vector<Affine>> coordinates;
  /// The element exists only where these hold.
  std::vector<Bound> guards;
  /// Only a load, a gather that moves whole blocks, and some maps can take an index that has one.
  std::optional<Displacement> displacement;

  bool operator==(const Index&) const = default;
};

/// Writes the program of a loop nest a step at a time.
class NestWriter {
 public:
  NestWriter(Sizes loops, int inner_loops);

  const LoopNest& nest() const { return nest_; }

  /// The index into a tensor of `shape` whose axis i is counted by loop loop_of_axis[i].
  Index counting(const Sizes& shape, const Axes& loop_of_axis) const;
  /// The position that `at` has in the tensor behind `view`, if that is affine.
  std::optional<Affine> locate(const op::View& view, const Index& at) const;

  /// Adds a step and returns its number. An equal earlier step is reused.
  int add(Step step);
  int add(const Literal& value) { return add(Step{value, value.dtype}); }
  int add(Size size);
  int load(const Access& from, DType dtype, const Index& at);

  /// The nest that stores step `result`, with dead steps removed.
  LoopNest finish(int result, Access store) const;

 private:
  LoopNest nest_;
};

/// Gives the step that computes operand number `operand` at an index.
using OperandReader = std::function<int(int operand, const Index& at)>;

/// Writes one element of a Map, View, Pad, Gather or Reduce, and returns its step. If the writer's loops cannot express
/// that element, returns nothing and reads no operand.
std::optional<int> write_element(const Op& op, std::span<const Type> operands, const Type& result, const Index& at,
                                 NestWriter& writer, const OperandReader& read);

/// The sizes of the axes that a reduction runs over, which are the inner loops that it needs.
Sizes reduced_sizes(const op::Reduce& op, const Sizes& operand);
/// Where each part lies in the result of a Concat.
std::vector<op::View> regions_of(const op::Concat& op, std::span<const Type> parts, const Sizes& result);

/// The nests that together compute a Map, View, Pad, Concat, Gather or Reduce whose result is not empty.
/// Operand i is read from buffer i, and the result is stored in the buffer after the last operand's.
std::vector<LoopNest> nests_of(const Op& op, std::span<const Type> operands);

}  // namespace anybatch
