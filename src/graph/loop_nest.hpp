#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "graph/ops.hpp"

namespace anybatch {

/// offset + i . strides, where i holds the counter of each loop.
struct Affine {
  Size offset = 0;
  Sizes strides;

  bool operator==(const Affine& other) const {
    return identical(offset, other.offset) && identical(strides, other.strides);
  }
};

/// Holds where 0 <= position < size.
struct Bound {
  Affine position;
  Size size = 0;

  bool operator==(const Bound& other) const { return position == other.position && identical(size, other.size); }
};

/// Elements of one sample's part of a buffer.
struct Access {
  int buffer = 0;
  Affine at;

  bool operator==(const Access&) const = default;
};

/// The steps of a scalar program, beside Literal and ScalarOp.
namespace step {

/// Reads a buffer of the step's type. With an operand (i64), reads that many elements further on.
/// Where one of `guards` does not hold, reads nothing and gives 0.
struct Load {
  Access from;
  std::vector<Bound> guards;

  bool operator==(const Load&) const = default;
};

/// Whether all the bounds hold.
struct Inside {
  std::vector<Bound> bounds;

  bool operator==(const Inside&) const = default;
};

/// Reduces its operand over all the inner loops. The result is invariant in them.
struct Reduce {
  ReduceOp function;

  bool operator==(const Reduce&) const = default;
};

/// An i64 that follows the free sizes.
struct FreeSize {
  Size size;

  bool operator==(const FreeSize& other) const { return identical(size, other.size); }
};

/// The final accumulator of the convolution or matrix product whose epilogue this program is.
struct Accumulator {
  bool operator==(const Accumulator&) const = default;
};

}  // namespace step

struct Step {
  std::variant<Literal, ScalarOp, step::Load, step::Inside, step::Reduce, step::FreeSize, step::Accumulator> action;
  DType dtype = DType::f32;
  std::vector<int> operands;  ///< Earlier steps.

  bool operator==(const Step&) const = default;
};

/// A scalar program inside loops: the one form in which back ends see every operator that has no kernel of its own.
///
/// The last step is the result, and has the type of the buffer that it is stored in. If it does not change along the
/// inner loops it is stored once, and `store` has stride 0 along them. No loop is empty.
struct LoopNest {
  Sizes loops;          ///< Outermost first; at least one.
  int inner_loops = 0;  ///< How many of the last loops a step::Reduce runs over; 0 if there is none.
  std::vector<Step> steps;
  Access store;
  /// The check of the plan that a sample fails if a result overflows f16.
  std::optional<int> overflow_check;

  int outer_loops() const { return static_cast<int>(loops.size()) - inner_loops; }
};

/// For each step, whether it changes along any of the loops [first, last).
std::vector<bool> varies_along(const LoopNest& nest, int first, int last);

/// The same nest without loops of one iteration, and with adjacent loops coalesced where all its accesses allow. It
/// keeps at least one outer loop, and one inner loop if it had any.
LoopNest with_fewest_loops(LoopNest nest);

/// The steps that `result` needs, itself included and in order, without those that only `known` ones need.
std::vector<int> steps_needed(const LoopNest& nest, int result, const std::function<bool(int)>& known);
LoopNest without_unused_steps(LoopNest nest);

/// The positions of a step's load and of its bounds.
std::vector<Affine*> affines_of(Step& step);

void for_each_size(Affine& affine, const SizeVisitor& visit);
void for_each_size(LoopNest& nest, const SizeVisitor& visit);

std::string to_string(const LoopNest& nest);

}  // namespace anybatch
